"""A conversation as an input and an answer."""

from collections.abc import Mapping
from typing import Any

from app.tasks.json_rows import chats_in, is_turns
from app.tasks.records import Record
from plumbing.console import listed
from plumbing.errors import BadFile

SPEAKERS = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
WHOLE_CHATS = ("messages", "conversations")
TURN_KEYS = ("role", "from", "content", "value")
TOOL_CALLS = ("tool_calls", "function_call")
NO_TOOLS = "Only text is taught, so write any tool's call, tool's result or picture as text, or remove the chat"


def check_no_tool_calls(record: Record) -> None:
    turns = [turn for key in chats_in(record.fields) for turn in record.fields[key]]
    if any(turn.get(key) for turn in turns for key in TOOL_CALLS):
        raise BadFile(f"{record.place}: a turn calls a tool. {NO_TOOLS}")


def turns_in(value: list[Any], place: str) -> list[tuple[str, str]]:
    turns = []
    for turn in value:
        speaker, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "\n".join(part["text"] for part in content)
        if (speaker := str(speaker).strip().lower()) not in SPEAKERS or not isinstance(content, str | None):
            raise BadFile(f"{place}: a turn is not a text from {', '.join(SPEAKERS)}. {NO_TOOLS}")
        turns.append((SPEAKERS[speaker], content or ""))
    return turns


def as_columns(record: Record, given: Mapping[str, str]) -> Record:
    """A chat as the columns system, user and assistant. The last reply is the answer, to all that came before it."""
    if not (every := chats_in(record.fields)):
        return record
    keys = [key for key in every if key in given.values()] or [key for key in every if key in WHOLE_CHATS] or every
    # A prompt's turns and its completion's may stand apart. Two endings, such as chosen and rejected, are no one chat.
    lists = sorted((turns_in(record.fields[key], record.place) for key in keys), key=lambda t: t[-1][0] == "assistant")
    if len(lists) > 2 or (len(lists) == 2 and (lists[0][-1][0] == "assistant" or len(lists[1]) > 1)):
        raise BadFile(f"{record.place}: {listed(keys)} are each a chat. Choose with --columns context=NAME,answer=NAME")
    turns = [turn for some in lists for turn in some]
    reply = turns.pop()[1] if turns[-1][0] == "assistant" else ""
    system, said = ([text for who, text in turns if (who == "system") == wanted] for wanted in (True, False))
    columns = {"system": "\n".join(system), "user": "\n".join(said), "assistant": reply, "turns": len(said)}
    others = {name: value for name, value in record.fields.items() if name not in keys}
    for key in keys:  # whatever else a turn holds becomes a column, so that it is named if it goes unused
        for place, turn in enumerate(record.fields[key]):
            others |= {f"{key}.{place}.{name}": value for name, value in turn.items() if name not in TURN_KEYS}
    return Record(record.place, others | columns)


def history_of(record: Record) -> list[str]:
    """What was said before a row's own input: as turns, or as Alpaca's pairs of a question and its reply."""
    history = record.fields.get("history")
    if not isinstance(history, list):
        return []
    if is_turns(history):
        return [text for _, text in turns_in(history, record.place)]
    if all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in history):
        return [text for pair in history for text in pair]
    return []
