"""Prefix beam search, frame by frame, in log space.

A prefix is known by a 64-bit hash, so no tree has to be kept: of its labels or, in a search for
text, of its text and its last label. Where paths merge, the heavier keeps its marks, so they are
those of a real path. Candidates gather until there are twice the width, and are then cut to the
width, so a frame costs about as much as sorting the beam.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.compiler.tracing import Variable, traced, when
from nopad.cpu.jit import inline, routine, subroutine
from nopad.cpu.runtime.scheduler import poll
from nopad.cpu.simd import (
    Vector,
    any_lane,
    lanes,
    load,
    load_as,
    lowest_bit,
    mask_bits,
    maximum,
    store,
    where,
)
from nopad.cpu.vecmath import exp_nonpositive, log
from nopad.ops.beam.cpu import endings, lightest, reading, shortlist, slots, words
from nopad.ops.beam.cpu.slots import (
    ALIAS,
    BEST_MARK,
    BLANK_MARK,
    BONUS,
    FRAMES,
    HEAVIEST,
    IN_BLANK,
    IN_LABEL,
    KEPT,
    KEY,
    LABEL_MARK,
    LAST,
    MARKS,
    NEXT_BLANK,
    NEXT_LABEL,
    NEXT_TOTAL,
    ORIGIN,
    PARENT,
    PARENT_KEY,
    REVIVED,
    SIZE,
    STAYED,
    TOTAL,
    Beam,
    Pruning,
)
from nopad.ops.beam.cpu.words import NONE, Scorer, extended_hash, reads_text
from nopad.ops.rows.cpu.softmax import SCALE, SHIFT, fill_norms, largest
from nopad.tensors.arrays import HostArray

# The rows of `Beam.stays`. The CEILING at a rank is the most score and earnings from there down.
_BLANK, _LABEL, _ARRIVING, _CEILING = range(4)
_NANOSECONDS_PER_STRETCH = 1e5
_LABELS_AT_ONCE = 32
_ROUNDING = 1e-12
_LOST_IN_ROUNDING = -37  # 1 plus its exponential is 1


class Search(NamedTuple):
    blank: int
    pruning: Pruning
    scorer: Scorer = words.NO_TEXT
    marks_lightest: bool = False  # see `lightest`


class _Frame(NamedTuple):
    logits: HostArray
    shift: float  # the two parts of the norm stay apart, since a huge one would swallow the other
    log_scale: float
    floor: float


@inline
def nanoseconds_per_frame(width: int, classes: int) -> float:
    return min(100 + 2.5 * classes + 60.0 * width, 1e12)


@inline
def restart(beam: Beam, scorer: Scorer) -> None:
    """Hold only the empty prefix."""
    beam.counts[:], beam.buckets[:], beam.scores[0], beam.links[0] = 0, NONE, 0, NONE
    beam.counts[SIZE] = beam.counts[slots.SLOTS] = 1
    beam.members[0] = beam.links[0, KEY] = beam.links[0, KEPT] = beam.links[0, REVIVED] = 0
    beam.scores[0, IN_LABEL] = -np.inf
    words.begin(scorer, beam.readings, 0)


@inline
def consume(caller: Any, beam: Beam, search: Search, logits: HostArray) -> None:
    nanoseconds = nanoseconds_per_frame(search.pruning.width, logits.shape[1])
    stretch = 1 + int(_NANOSECONDS_PER_STRETCH / nanoseconds)
    for first in range(0, len(logits), stretch):
        frames = logits[first : first + stretch]
        _consume_stretch(beam, search, frames)
        poll(caller, nanoseconds * len(frames))


@inline
def is_poisoned(beam: Beam) -> bool:
    return beam.counts[SIZE] > 0 and math.isnan(beam.scores[beam.members[0], TOTAL])


@inline
def log_add(a: float, b: float) -> float:
    top = max(a, b)
    return top + math.log(1 + math.exp(min(a, b) - top)) if top > -np.inf else top


@routine
def _consume_stretch(beam: Beam, search: Search, logits: HostArray) -> None:
    beam = slots.with_fixed_columns(beam)
    for at in range(len(logits)):
        if is_poisoned(beam):
            return
        fill_norms(logits[at : at + 1], beam.norms)
        shift, log_scale = beam.norms[0, SHIFT], math.log(beam.norms[0, SCALE])
        if math.isnan(log_scale):
            restart(beam, search.scorer)
            beam.scores[0, TOTAL] = np.nan
            return
        frame = _Frame(logits[at], shift, log_scale, min(search.pruning.label_floor, log_scale))
        if _passes_in_silence(beam, frame, search.blank):
            continue
        _score_stays(beam, frame, search.blank)
        if words.is_closed(search.scorer) and frame.floor > -np.inf:
            endings.revive(beam, search.scorer, logits[at, search.blank] - shift + log_scale)
        if search.marks_lightest:
            lightest.choose_marks(beam, search.scorer.spellings, search.pruning.margin)
        _adopt(beam, search, frame, _gather_candidates(beam, search, frame))


@inline
def _passes_in_silence(beam: Beam, frame: _Frame, blank: int) -> bool:
    """If all paths are in a blank and can only stay there, add its score: no rank or mark moves."""
    members, scores, logits = beam.members[: beam.counts[SIZE]], beam.scores, frame.logits
    if frame.floor == -np.inf or logits[blank] < frame.shift:
        return False
    for rank in range(len(members)):
        if scores[members[rank], IN_LABEL] > -np.inf:
            return False
    if _normalised(frame, max(largest(logits[:blank]), largest(logits[blank + 1 :]))) > -np.inf:
        return False
    for rank in range(len(members)):
        scores[members[rank], TOTAL] += _emission(frame, blank)
        scores[members[rank], IN_BLANK] = scores[members[rank], TOTAL]
    beam.counts[FRAMES] += 1
    return True


@inline
def _emission(frame: _Frame, label: int) -> float:
    return _normalised(frame, frame.logits[label])


@inline
def _normalised(frame: _Frame, logit: float) -> float:
    emission = logit - frame.shift + frame.log_scale
    return emission if emission >= frame.floor else -np.inf


@traced
def _log_sum(a: Vector, b: Vector) -> Vector:
    top, gap = maximum(a, b), -abs(a - b)
    total = Variable(top)
    with when(any_lane(gap > _LOST_IN_ROUNDING)):
        total.value = where(top > -np.inf, top + log(exp_nonpositive(gap) + 1), top)
    return total.value


@inline
def _source(beam: Beam, slot: int, label: int) -> tuple[float, int]:
    """The score and the mark of the paths that `label` can extend: a repeat needs a blank."""
    if label == beam.links[slot, LAST]:
        return beam.scores[slot, IN_BLANK], beam.links[slot, BLANK_MARK]
    return beam.scores[slot, TOTAL], beam.links[slot, BEST_MARK]


@inline
def _enter_members(beam: Beam) -> None:
    slots.clear_table(beam)
    for rank in range(beam.counts[SIZE]):
        slots.enter(beam, KEY, beam.members[rank])


@inline
def _score_stays(beam: Beam, frame: _Frame, blank: int) -> None:
    """Score the beam's own prefixes for one more frame, with what each gets from its parent."""
    scores, links, stays, size = beam.scores, beam.links, beam.stays, beam.counts[SIZE]
    _enter_members(beam)
    in_blank = _emission(frame, blank)
    for rank in range(size):
        slot = beam.members[rank]
        last, parent = links[slot, LAST], slots.look_up(beam, KEY, links[slot, PARENT_KEY])[0]
        emission = _emission(frame, max(last, 0))  # the empty prefix has no paths in a label
        arriving, mark = (-np.inf, int(NONE)) if parent == NONE else _source(beam, parent, last)
        staying = scores[slot, IN_LABEL]
        links[slot, PARENT], links[slot, ORIGIN] = parent, mark if arriving > staying else STAYED
        scores[slot, HEAVIEST] = max(arriving, staying) + emission
        scores[slot, NEXT_BLANK] = stays[_BLANK, rank] = scores[slot, TOTAL] + in_blank
        stays[_LABEL, rank], stays[_ARRIVING, rank] = staying + emission, arriving + emission
    for rank in range(size, size + lanes(stays) - 1 & -lanes(stays)):
        stays[_BLANK, rank] = stays[_LABEL, rank] = stays[_ARRIVING, rank] = 0
    for at in range(0, size, lanes(stays)):
        store(stays[_LABEL], at, _log_sum(load(stays[_LABEL], at), load(stays[_ARRIVING], at)))
    for at in range(0, size, lanes(stays)):
        store(stays[_BLANK], at, _log_sum(load(stays[_BLANK], at), load(stays[_LABEL], at)))
    for rank in range(size):
        slot = beam.members[rank]
        scores[slot, NEXT_LABEL] = stays[_LABEL, rank]
        scores[slot, NEXT_TOTAL] = stays[_BLANK, rank]


@inline
def _gather_candidates(beam: Beam, search: Search, frame: _Frame) -> int:
    """List the beam's prefixes, and the new ones that might enter it. Return how many."""
    size, is_text, logits = beam.counts[SIZE], reads_text(search.scorer), frame.logits
    is_full, ceiling, best, worst = size == search.pruning.width, -np.inf, -np.inf, np.inf
    for rank in range(size - 1, -1, -1):
        slot = beam.members[rank]
        earned = words.earned(beam.readings, 2 * slot) if is_text else 0.0
        beam.stays[_CEILING, rank] = ceiling = max(ceiling, beam.scores[slot, TOTAL] + earned)
        best, worst = max(best, slots.rank_of(beam, slot)), min(worst, slots.rank_of(beam, slot))
    count, bar = 0, _assured(beam, frame, search.blank) if is_full and not is_text else -np.inf
    for rank in range(size):
        beam.order[0, count] = slot = beam.members[rank]
        count += not slots.rank_of(beam, slot) < bar
    bar = max(bar, max(worst if is_full else -np.inf, best - search.pruning.margin))
    least, last = _least_tried(beam, search, frame)
    for first in range(0, len(logits), _LABELS_AT_ONCE):
        # What a label earns as text is known only once it is read, so the bar rules out none.
        bits = _contenders(frame, first, least, np.inf if is_text else ceiling, bar)
        while bits:
            label, bits = first + lowest_bit(bits), bits & bits - 1
            if _is_tried(logits[label], label, least, last):
                count, bar = _try_label(beam, search, (label, _emission(frame, label)), count, bar)
    return count


@inline
def _contenders(frame: _Frame, first: int, least: float, ceiling: float, bar: float) -> int:
    """A bit for each of some labels that is not pruned, and would lift `ceiling` over `bar`."""
    logits, bits = frame.logits[first : first + _LABELS_AT_ONCE], 0
    peak = largest(logits)
    if peak >= least and ceiling + _normalised(frame, peak) > bar:
        for at in range(0, len(logits), lanes(np.float64)):
            some = load_as(np.float64, logits, at, len(logits) - at, -np.inf)
            emissions = some - frame.shift + frame.log_scale
            is_open = (some >= least) & (emissions >= frame.floor) & (ceiling + emissions > bar)
            bits |= mask_bits(is_open) << at
    return bits


@inline
def _least_tried(beam: Beam, search: Search, frame: _Frame) -> tuple[float, int]:
    """The lowest logit that is tried, and the last label that is tried with it."""
    if not search.pruning.shortlists:
        return -np.inf, int(NONE)
    last = shortlist.last_listed(frame.logits, beam.shortlist)
    # A hotword may make up for its whole weight in one label.
    in_reach = frame.shift - search.scorer.hotwords.most_gain
    if in_reach < frame.logits[last]:
        return in_reach, int(NONE)
    return float(frame.logits[last]), last


@inline
def _is_tried(logit: float, label: int, least: float, last: int) -> bool:
    return logit > least or (logit == least and label <= last)


@inline
def _try_label(
    beam: Beam, search: Search, step: tuple[int, float], count: int, bar: float
) -> tuple[int, float]:
    """List the prefixes that beat `bar` with one more label. Return the new count and bar."""
    (label, emission), scorer, order = step, search.scorer, beam.order[0]
    if label == search.blank:
        return count, bar
    lift = emission + words.most_added(scorer, label) if reads_text(scorer) else emission
    for rank in range(beam.counts[SIZE]):
        if beam.stays[_CEILING, rank] + lift <= bar:
            break
        slot = _extend(beam, scorer, beam.members[rank], step, bar)
        if slot != NONE and not _is_listed(beam, slot, count):
            order[count], count = slot, count + 1
            bar = max(bar, slots.rank_of(beam, slot) - search.pruning.margin)
            if count == len(order):
                count, bar = search.pruning.width, max(bar, _make_room(beam, scorer))
    return count, bar


@inline
def _is_listed(beam: Beam, slot: int, count: int) -> bool:
    """One of the beam's own may have been cut before another spelling added to its score."""
    found = False
    for at in range(0 if beam.links[slot, KEPT] == NONE else count):
        found |= beam.order[0, at] == slot
    return found


@inline
def _assured(beam: Beam, frame: _Frame, blank: int) -> float:
    """A score that as many candidates beat as there are prefixes: each plus the frame's best label.

    Without it, such a frame would fill the list again and again with labels that lose to that one.
    """
    if not frame.logits[blank] < frame.shift:
        return -np.inf
    label, least = 0, np.inf
    while label < len(frame.logits) - 1 and frame.logits[label] < frame.shift:
        label += 1
    for rank in range(beam.counts[SIZE]):
        slot = beam.members[rank]
        score = _source(beam, slot, label)[0] + _emission(frame, label)
        if label == beam.links[slot, LAST] and beam.links[slot, PARENT] == NONE:
            score = max(score, beam.scores[slot, NEXT_TOTAL])  # no other prefix leads to it
        least = min(least, score)
    return least - _ROUNDING * (1 + abs(least))


@inline
def _extend(beam: Beam, scorer: Scorer, parent: int, step: tuple[int, float], bar: float) -> int:
    """Add a label to a prefix. Return the result's slot, if this may have lifted it over `bar`."""
    scores, links, (label, emission) = beam.scores, beam.links, step
    score, mark = _source(beam, parent, label)
    score, slot = score + emission, slots.take_slot(beam)
    bonus, key = read_label(beam, scorer, parent, label, slot)
    beam.counts[slots.TRIED] += 1
    known, bucket = slots.look_up(beam, KEY, key)
    if known == NONE and score + bonus > bar:
        beam.buckets[bucket] = beam.counts[slots.EPOCH] + slot
        scores[slot, NEXT_TOTAL] = scores[slot, NEXT_LABEL] = scores[slot, HEAVIEST] = score
        scores[slot, NEXT_BLANK], scores[slot, BONUS] = -np.inf, bonus
        links[slot, ORIGIN] = links[slot, BEST_MARK] = mark
        links[slot, LAST], links[slot, KEY], links[slot, KEPT] = label, key, NONE
        links[slot, PARENT], links[slot, PARENT_KEY] = parent, links[parent, KEY]
        links[slot, REVIVED] = links[parent, REVIVED]
        return slot
    slots.free_slot(beam, slot)
    if known != NONE and links[known, PARENT] != parent:  # other labels spell the same text
        scores[known, NEXT_LABEL] = log_add(scores[known, NEXT_LABEL], score)
        scores[known, NEXT_TOTAL] = log_add(scores[known, NEXT_TOTAL], score)
        if score > scores[known, HEAVIEST]:
            scores[known, HEAVIEST], links[known, ORIGIN] = score, mark
        if links[known, KEPT] != NONE and slots.rank_of(beam, known) > bar:
            return known
    return NONE


@inline
def read_label(beam: Beam, scorer: Scorer, parent: int, label: int, slot: int) -> tuple[float, int]:
    """Give `slot` the reading of a prefix with one more label. Return its BONUS and its KEY."""
    readings, bonus, before = beam.readings, 0.0, beam.links[parent, KEY]
    if reads_text(scorer):
        reading.extend(scorer, readings, parent, label, slot)
        bonus = words.earned(readings, 2 * slot) + words.outlook(scorer, readings, 2 * slot)
        if scorer.model.unit != words.SUBWORDS:  # which tells the spellings of a text apart
            # The inverse keeps it apart from the hashes of longer texts.
            before = ~readings.places[2 * slot, words.TEXT] ^ readings.places[2 * slot, words.BYTES]
    return bonus, extended_hash(before, label)


@inline
def _cut(beam: Beam, scorer: Scorer, count: int) -> int:
    """Keep the best candidates. The beam's own slots are still needed, as parents."""
    for at in range(count):
        beam.ranks[0, at] = slots.rank_of(beam, beam.order[0, at])
    slots.sort_candidates(beam.order, beam.ranks, count)
    if words.is_closed(scorer):
        endings.keep_one(beam, scorer, count)
    for at in range(len(beam.members), count):
        if beam.links[beam.order[0, at], KEPT] == NONE:
            slots.free_slot(beam, beam.order[0, at])
    return min(count, len(beam.members))


@subroutine
def _make_room(beam: Beam, scorer: Scorer) -> float:
    """Return the score that further candidates must beat."""
    count = _cut(beam, scorer, beam.order.shape[1])
    _enter_members(beam)
    for at in range(count):
        slots.enter(beam, KEY, beam.order[0, at])
    return beam.ranks[0, count - 1]


@inline
def _adopt(beam: Beam, search: Search, frame: _Frame, count: int) -> None:
    """Make the best candidates the beam."""
    scores, links, counts, order = beam.scores, beam.links, beam.counts, beam.order[0]
    count, size = _cut(beam, search.scorer, count), 0
    ending = endings.first(beam, search.scorer, count) if words.is_closed(search.scorer) else NONE
    slots.clear_table(beam)
    for at in range(count):
        slot, score = order[at], beam.ranks[0, at]
        stays = score > -np.inf and (
            score >= beam.ranks[0, 0] - search.pruning.margin or at == ending
        )
        if stays and search.pruning.by_history:
            links[slot, ALIAS] = words.future_hash(beam.readings, 2 * slot, links[slot, LAST])
            stays = slots.enter(beam, ALIAS, slot) == slot
        if stays:
            for part in range(TOTAL, IN_LABEL + 1):
                scores[slot, part] = scores[slot, NEXT_TOTAL + part]
            _update_marks(beam, search, frame, slot)
            links[slot, KEPT], order[size], size = counts[FRAMES] + 1, slot, size + 1
        elif links[slot, KEPT] == NONE:
            slots.free_slot(beam, slot)
    counts[FRAMES] += 1
    for rank in range(counts[SIZE]):
        if links[beam.members[rank], KEPT] != counts[FRAMES]:
            slots.free_slot(beam, beam.members[rank])
    for rank in range(size):
        beam.members[rank] = order[rank]
    counts[SIZE] = size


@inline
def _update_marks(beam: Beam, search: Search, frame: _Frame, slot: int) -> None:
    links, marks, now = beam.links[slot], beam.marks, beam.counts[FRAMES]
    label, held, mark = links[LAST], links[LABEL_MARK], beam.counts[MARKS]
    is_text, begins = reads_text(search.scorer), links[ORIGIN] != STAYED
    # A span grows only by frames that favour its label, so that silence writes no marks.
    grows = is_text and label != NONE and frame.logits[label] >= frame.logits[search.blank]
    if begins or grows or (search.marks_lightest and beam.scores[slot, IN_LABEL] > -np.inf):
        marks[mark, slots.LABEL] = label
        marks[mark, slots.FRAME] = now if begins else marks[held, slots.FRAME]
        marks[mark, slots.PREVIOUS] = links[ORIGIN] if begins else marks[held, slots.PREVIOUS]
        if is_text:
            mass = int(slots.MASS_OF_ONE * math.exp(_emission(frame, label)))
            marks[mark, slots.END] = now + 1
            marks[mark, slots.MASS] = mass if begins else mass + marks[held, slots.MASS]
        links[LABEL_MARK], beam.counts[MARKS] = mark, mark + 1
    links[BLANK_MARK] = links[BEST_MARK]
    if beam.scores[slot, IN_BLANK] < beam.scores[slot, IN_LABEL]:
        links[BEST_MARK] = links[LABEL_MARK]
