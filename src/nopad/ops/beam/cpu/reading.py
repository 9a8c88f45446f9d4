"""Reading a prefix's text letter by letter.

Plain letters between spaces take a short way. All else goes through three stages: bytes become
letters, an apostrophe waits to see whether it is inside a word, and the symbols that result are
cut into words.
"""

from nopad.cpu.jit import inline, subroutine
from nopad.ops.beam.cpu import phrases
from nopad.ops.beam.cpu.letters import (
    ALONE,
    APOSTROPHE,
    BYTE,
    MARK,
    PLAIN,
    REPLACEMENT,
    SPACE,
    at_an_edge,
    in_models_case,
    joins,
    kind_of,
)
from nopad.ops.beam.cpu.trie import OUTSIDE, ROOT, child_of
from nopad.ops.beam.cpu.words import (
    BYTES,
    CHARACTERS,
    FROM_HOTWORDS,
    FROM_MODEL,
    FROM_WORDS,
    HOT_NODE,
    IS_A_WORD,
    LETTERS,
    NODE,
    NONE,
    PLACES,
    SPELLING,
    STAGE,
    SUBWORDS,
    SUMS,
    TEXT,
    UNLISTED,
    Readings,
    Scorer,
    extended_hash,
    is_closed,
    model_score,
)
from nopad.tensors.arrays import HostArray

# The values of STAGE. A greater one is an apostrophe that waits. A space brings back the first.
_ALL_PLAIN, _IN_A_WORD, _AFTER_A_BREAK = range(3)


@inline
def extend(scorer: Scorer, readings: Readings, source: int, label: int, slot: int) -> None:
    """Give `slot` the reading of another slot, `source`, followed by `label`."""
    spellings, places, row = scorer.spellings, readings.places, 2 * source
    for at in range(spellings.offsets[label], spellings.offsets[label + 1]):
        letter = int(spellings.letters[at])
        if letter == SPACE:
            row = ended(scorer, readings, row)
            continue
        row = _moved(readings, row, 2 * slot)
        if spellings.script[letter] | places[row, STAGE] | scorer.model.unit:
            _read_byte_or_letter(scorer, readings, row, letter)
            continue
        places[row, TEXT] = extended_hash(places[row, TEXT], letter)
        places[row, SPELLING] = extended_hash(places[row, SPELLING], letter)
        places[row, LETTERS] += 1
        places[row, NODE] = child_of(scorer.lexicon.trie, places[row, NODE], letter)
        places[row, HOT_NODE] = phrases.follow(scorer.hotwords, places[row, HOT_NODE], letter)
    _moved(readings, row, 2 * slot)
    if scorer.model.unit == SUBWORDS:
        _add_unit(scorer, readings, 2 * slot, label)


@inline
def ended(scorer: Scorer, readings: Readings, row: int) -> int:
    """The row that has this reading with no word open."""
    if readings.places[row, LETTERS] == 0:
        return row
    if readings.places[row + 1, LETTERS] == NONE:
        # Two subroutines, so that the common one is passed only the tables that it reads.
        if readings.places[row, STAGE] == _ALL_PLAIN:
            _end_plain_word(scorer, readings, row)
        else:
            _end_other_words(scorer, readings, row)
    return row + 1


@inline
def _moved(readings: Readings, source: int, row: int) -> int:
    if source != row:
        _copy(readings, source, row)
        readings.places[row + 1, LETTERS] = NONE
    return row


@inline
def _copy(readings: Readings, source: int, row: int) -> None:
    places, sums, contexts, _ = readings
    for at in range(PLACES):
        places[row, at] = places[source, at]
    for at in range(SUMS):
        sums[row, at] = sums[source, at]
    for at in range(contexts.shape[1]):
        contexts[row, at] = contexts[source, at]


@subroutine
def _end_plain_word(scorer: Scorer, readings: Readings, row: int) -> None:
    (places, sums, contexts, _), after = readings, row + 1
    node = places[row, NODE]
    from_model = model_score(scorer, contexts[row], int(scorer.lexicon.ids[node]), contexts[after])
    sums[after, FROM_MODEL] = sums[row, FROM_MODEL] + from_model
    sums[after, FROM_WORDS] = sums[row, FROM_WORDS] + _bonus(scorer, node)
    sums[after, FROM_HOTWORDS] = sums[row, FROM_HOTWORDS]
    _reach(scorer, readings, after, phrases.follow(scorer.hotwords, places[row, HOT_NODE], SPACE))
    places[after, TEXT] = extended_hash(places[row, TEXT], SPACE)
    _await_a_word(places, after)


@subroutine
def _end_other_words(scorer: Scorer, readings: Readings, row: int) -> None:
    _copy(readings, row, row + 1)
    _read_byte_or_letter(scorer, readings, row + 1, int(SPACE))
    _await_a_word(readings.places, row + 1)


@inline
def _await_a_word(places: HostArray, row: int) -> None:
    places[row, SPELLING] = places[row, LETTERS] = places[row, BYTES] = 0
    places[row, NODE], places[row, STAGE] = ROOT, _ALL_PLAIN


@subroutine
def _read_byte_or_letter(scorer: Scorer, readings: Readings, row: int, letter: int) -> None:
    """BYTES has the bits of an unfinished letter, and below them how many bytes it lacks."""
    places, script = readings.places[row], scorer.spellings.script
    if places[STAGE] == _ALL_PLAIN:
        places[STAGE] = _IN_A_WORD if places[LETTERS] else _AFTER_A_BREAK
        if scorer.model.unit == CHARACTERS and places[TEXT] != 0:
            _add_unit(scorer, readings, row, int(SPACE))  # only now, as a text may end in a space
    places[LETTERS] += 1
    held, byte, is_byte = places[BYTES], letter & 0xFF, kind_of(script, letter) == BYTE
    places[BYTES] = 0
    if held and is_byte and byte < 0xC0:
        bits = held >> 2 << 6 | byte & 0x3F
        if held & 3 > 1:
            places[BYTES] = bits << 2 | (held & 3) - 1
        else:
            is_valid = 0x80 <= bits < 0xD800 or 0xE000 <= bits < len(script)
            _read_letter(scorer, readings, row, bits if is_valid else int(REPLACEMENT))
    else:
        if held:
            _read_letter(scorer, readings, row, int(REPLACEMENT))
        if is_byte and 0xC2 <= byte <= 0xF4:
            lacking = 1 + int(byte >= 0xE0) + int(byte >= 0xF0)
            places[BYTES] = (byte & 0x3F >> lacking) << 2 | lacking
        else:
            _read_letter(scorer, readings, row, int(REPLACEMENT) if is_byte else letter)
    places[SPELLING] = extended_hash(extended_hash(places[NODE], places[STAGE]), places[BYTES])


@subroutine
def _read_letter(scorer: Scorer, readings: Readings, row: int, letter: int) -> None:
    places, kind = readings.places[row], kind_of(scorer.spellings.script, letter)
    places[TEXT] = extended_hash(places[TEXT], letter)
    if scorer.model.unit == CHARACTERS and letter != SPACE:
        _add_unit(scorer, readings, row, letter)
    if places[STAGE] > _AFTER_A_BREAK:
        waiting, places[STAGE] = places[STAGE], _IN_A_WORD
        _read_symbol(scorer, readings, row, waiting if kind == PLAIN else at_an_edge(waiting))
    if kind == APOSTROPHE and places[STAGE] == _IN_A_WORD:
        places[STAGE] = letter
    else:
        _read_symbol(scorer, readings, row, at_an_edge(letter) if kind == APOSTROPHE else letter)


@subroutine
def _read_symbol(scorer: Scorer, readings: Readings, row: int, symbol: int) -> None:
    places, script, hotwords = readings.places[row], scorer.spellings.script, scorer.hotwords
    kind, is_joined = kind_of(script, symbol), joins(script, symbol)
    if places[STAGE] == _IN_A_WORD and not is_joined:
        _reach(scorer, readings, row, phrases.follow(hotwords, places[HOT_NODE], SPACE))
    if kind != MARK:
        places[HOT_NODE] = phrases.follow(hotwords, places[HOT_NODE], symbol)
    elif symbol != SPACE:
        hot = phrases.continued(hotwords, places[HOT_NODE], symbol)
        if hot != OUTSIDE:
            _reach(scorer, readings, row, hot)
    if kind == ALONE:
        _reach(scorer, readings, row, phrases.follow(hotwords, places[HOT_NODE], SPACE))

    places[STAGE] = _IN_A_WORD if is_joined else _AFTER_A_BREAK
    if places[NODE] == OUTSIDE:  # an unlisted word goes on to the next break
        if is_joined:
            return
        _add_word(scorer, readings, row, int(OUTSIDE))
        places[NODE] = ROOT
    places[NODE] = _cut_words(scorer, readings, row, in_models_case(script, symbol))


@inline
def _cut_words(scorer: Scorer, readings: Readings, row: int, symbol: int) -> int:
    """Take the longest words off the open text, until the rest begins one. Return its node."""
    lexicon, script, text = scorer.lexicon, scorer.spellings.script, readings.open_text
    node = readings.places[row, NODE]
    child = child_of(lexicon.trie, node, symbol)
    if lexicon.kinds[child] != UNLISTED:
        return child
    first = last = len(text) - 1
    text[last] = symbol
    while node != ROOT:
        first -= 1
        text[first], node = lexicon.trie.letters[node], lexicon.parents[node]
    while first <= last:
        node, word, end = int(ROOT), int(OUTSIDE), first + 1
        for at in range(first, last + 1):
            node = child_of(lexicon.trie, node, text[at])
            if lexicon.kinds[node] == UNLISTED:
                break
            if at == last:
                return node
            is_cut = not (joins(script, text[at]) and joins(script, text[at + 1]))
            if is_cut and lexicon.kinds[node] == IS_A_WORD:
                # A shorter word wins if this one would break the next, and strand a letter.
                is_stranded = kind_of(script, text[at + 1]) == ALONE and not _begins_a_word(
                    scorer, text, at + 1, at + 1
                )
                if not (
                    is_stranded and word != OUTSIDE and _begins_a_word(scorer, text, end, last)
                ):
                    word, end = node, at + 1
        if word == OUTSIDE and joins(script, text[first]):
            while end <= last and joins(script, text[end]):
                end += 1
            if end > last:
                return OUTSIDE
        kind = kind_of(script, text[first])
        if word == OUTSIDE and kind == ALONE and not is_closed(scorer):
            # The penalty is for misspellings, and would only delete a rare letter.
            _add(scorer, readings, row, int(lexicon.ids[OUTSIDE]), scorer.weights.word)
            readings.places[row, LETTERS] = 1
        elif word != OUTSIDE or kind != MARK:  # an unlisted mark is free
            _add_word(scorer, readings, row, word)
        first = end
    return ROOT


@inline
def _begins_a_word(scorer: Scorer, text: HostArray, first: int, last: int) -> bool:
    node = int(ROOT)
    for at in range(first, last + 1):
        node = child_of(scorer.lexicon.trie, node, text[at])
    return scorer.lexicon.kinds[node] != UNLISTED


@inline
def _reach(scorer: Scorer, readings: Readings, row: int, hot: int) -> None:
    readings.sums[row, FROM_HOTWORDS] += scorer.hotwords.gains[hot]
    readings.places[row, HOT_NODE] = phrases.unfinished(scorer.hotwords, hot)


@inline
def _bonus(scorer: Scorer, node: int) -> float:
    weights = scorer.weights
    return weights.word + (0.0 if scorer.lexicon.kinds[node] == IS_A_WORD else weights.unlisted)


@inline
def _add_word(scorer: Scorer, readings: Readings, row: int, node: int) -> None:
    _add(scorer, readings, row, int(scorer.lexicon.ids[node]), _bonus(scorer, node))
    readings.places[row, LETTERS] = 1


@inline
def _add_unit(scorer: Scorer, readings: Readings, row: int, letter_or_label: int) -> None:
    unit = int(scorer.model.ids[letter_or_label])
    if unit != NONE:
        _add(scorer, readings, row, unit, scorer.weights.unit)


@subroutine
def _add(scorer: Scorer, readings: Readings, row: int, unit: int, bonus: float) -> None:
    (_, sums, contexts, _), spare = readings, len(readings.contexts) - 1
    sums[row, FROM_WORDS] += bonus
    if unit != NONE:
        sums[row, FROM_MODEL] += model_score(scorer, contexts[row], unit, contexts[spare])
        for at in range(contexts.shape[1]):
            contexts[row, at] = contexts[spare, at]
