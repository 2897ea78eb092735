"""Labels that a spreadsheet or a library has respelt, and that are one label all the same."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection

NUMBER = r"-?\d+([.,]\d+)?"
TRUTH = r"(?i)true|false"


def plain_spelling(answer: str, is_older: bool) -> str:
    """Spreadsheets turn true into TRUE, and 1 into 1.0. But 1.000 may well be a thousand."""
    if re.fullmatch(NUMBER, answer):
        return answer if answer.endswith(".000") and not is_older else re.sub(r"(\.0+|,00?)$", "", answer)
    if re.fullmatch(TRUTH, answer):
        return answer.lower()
    return answer if is_older else unicodedata.normalize("NFC", answer)


def respell(answers: Collection[str], taught: Collection[str] = (), is_older: bool = False) -> dict[str, str]:
    """As the `taught` ones are spelt, or else plainly where that cannot change what is meant.

    That is so if all are whole numbers or all are truth values, and for two spellings of one number or one text.
    Tasks that were read by older rules have all numbers plain, and no texts merged.
    """
    plain = {answer: plain_spelling(answer, is_older) for answer in (*answers, *taught)}
    n_spellings = Counter(plain.values())
    are_numbers, are_truths = (all(re.fullmatch(kind, answer) for answer in plain) for kind in (NUMBER, TRUTH))
    are_whole = are_numbers and (is_older or all(re.fullmatch(r"-?\d+", each) for each in plain.values()))
    theirs = {plain[answer]: answer for answer in sorted(taught)}

    def spelling(answer: str) -> str:
        is_text = not re.fullmatch(NUMBER, answer) and not re.fullmatch(TRUTH, answer)
        has_twin = n_spellings[plain[answer]] > 1 and (are_numbers or is_text)
        return theirs.get(plain[answer], plain[answer] if are_whole or are_truths or has_twin else answer)

    return {answer: answer if answer in taught else spelling(answer) for answer in answers}


def merged_spellings(spelling: dict[str, str]) -> list[str]:
    written: dict[str, list[str]] = {}
    for answer in sorted(spelling):
        written.setdefault(spelling[answer], []).append(answer)
    merged = [" and ".join(map(repr, some)) for some in written.values() if len(some) > 1]
    return (
        [f"{len(merged)} answer(s) have several spellings, which were merged: {'; '.join(merged[:5])}"]
        if merged
        else []
    )
