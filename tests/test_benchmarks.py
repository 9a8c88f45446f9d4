"""The benchmark's workloads agree with their peers. Nothing is timed here."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import chart, report
from benchmarks.contest import Contest, error, errors
from benchmarks.operators import (
    bag,
    calls,
    crf,
    ctc,
    decoding,
    dot,
    encoders,
    finetune,
    layers,
    pool,
    rnn,
    serving,
    take,
    transducer,
)
from benchmarks.operators.buckets import bucketings
from benchmarks.operators.inputs import between, text

SMALL = {
    "rnn-infer": (rnn.infer, "gru", text, 3, 4, 5, False, np.float64),
    "rnn-train-equal": (rnn.train, "lstm", between(4, 4), 3, 4, 5),
    "rnn-train-buckets": (rnn.train, "lstm", text, 5, 4, 5),
    "rnn-last-step": (rnn.train_on_last_step, text, 3, 4, 5),
    "rnn-dense": (rnn.dense, 3, 2, 4, 5, True),
    "attention": (layers.attention, text, 3, 2, 4),
    "attention-causal-train": (layers.attention, text, 3, 2, 4, True, True),
    "conv": (layers.convolution, text, 3, 4, 3),
    "conv-depthwise-train": (layers.convolution, text, 3, 4, 5, True, 4),
    "finetune": (finetune.finetune, text, 3, 12),
    "crf-decode": (crf.crf, 3, 4, True),
    "take": (take.take, (4, 9, 3), 1, 5),
    "embedding": (take.embedding_train, 9, 4, 20),
    "bag-infer": (bag.bag, 50, 4, 3),
    "bag-train": (bag.bag, 50, 4, 3, True),
    "dense-csr": (dot.dense_csr, 3, 4, 50, 0.2),
    "csr-dense": (dot.csr_dense, (6, 9), 0.3, 4, True),
    **{name: (row.build,) for name, row in calls.ROWS.items()},
    "pool": (pool.pool, "max", 5, 4),
}
SMALL_ON_GPU = {
    "rnn-infer": (rnn.infer_on_gpu, "lstm", text, 3, 4, 5),
    "rnn-train": (rnn.train, "lstm", text, 3, 4, 5),
    "ctc": (ctc.train, between(6, 9), between(1, 3), 2, 5),
    "transducer": (transducer.train, between(2, 4), between(1, 2), 2, 4, 5),
    "rnnt": (transducer.train_on_logits, between(2, 4), between(1, 2), 2, 5),
    "crf": (crf.crf, 1, 3),
}


def _check(build, *args, **options):
    contest = build(np.random.default_rng(0), *args, **options)
    assert error(contest.ours(), contest.expected) <= contest.tolerance
    for name, difference in errors(contest).items():
        assert difference <= contest.tolerance, name


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", SMALL)
def test_workloads(name):
    _check(*SMALL[name])


@pytest.mark.parametrize(
    "workload",
    [
        (rnn.infer, "gru", text, 3, 4, 5),
        (rnn.requests, "lstm", 3, 2, 4),
        (serving.serve, "int8", "lstm", text, 8, 32, 32),
        (serving.serve, "bfloat16", "gru", text, 3, 4, 5),
    ],
)
def test_workloads_beside_onnx_runtime(workload):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    _check(*workload)


def test_the_encoder_agrees_with_transformers(rng):
    contest = encoders.encode(rng, encoders.MINILM, "full", encoders.single, peers=())
    assert contest.judge(contest.ours(), contest.expected) <= contest.tolerance


def test_decoding_needs_no_peer_and_beats_the_best_path(rng):
    contest = decoding.decode(rng, 4, 16, hotwords=5, with_peer=False)
    assert contest.judge(contest.ours(), contest.expected) < 0


@pytest.mark.parametrize("name", SMALL_ON_GPU)
def test_gpu_workloads(name, gpu):
    _check(*SMALL_ON_GPU[name], device=gpu)


def test_the_check_notices_a_peer_that_does_other_work():
    with pytest.raises(AssertionError, match="idle"):
        _check(lambda _: Contest(lambda: np.ones(2), np.ones(2), {"idle": lambda: np.zeros(2)}))


def test_the_check_notices_wrong_results():
    right = np.array([1.0, 2.0])
    assert error((right, np.array([1.0, 3.0])), (right, right)) == 0.5
    assert error(right[:1], right) == np.inf
    assert np.isnan(error(right * np.nan, right))


def test_buckets_are_cut_where_they_save_most_and_lose_no_row():
    lengths = np.array([2, 40, 1, 2, 39, 2])
    ways, x = bucketings(lengths), np.arange(lengths.sum())
    assert [[it.tolist() for it in way] for way in ways] == [
        [[1, 2, 2, 2, 39, 40]],
        [[1, 2, 2, 2], [39, 40]],
    ]
    assert all(way.unpad(way.pad(x)).tolist() == x.tolist() for way in ways)
    assert len(bucketings(np.full(9, 5))) == 1


def test_the_chart_reads_a_saved_table():
    seconds = {"nopad": 2.0, "torch, 4 buckets": 3.0, "nopad, plain": 2.0}
    results = [report.Result("a", 1, peer, seconds) for peer in (*list(seconds)[1:], None)]
    page = "\n".join(["Prose", report.HEADER, *map(str, results), "", "| b | 1 | c | 2 | 2.0x |"])
    assert chart.read_table(page) == [("a", "torch, 4 buckets", 1.5)]


def test_memory_is_seen_under_an_earlier_peak():
    pytest.importorskip("resource")
    pytest.importorskip("psutil")
    program = (
        "import numpy as np; from benchmarks.scaling import added_megabytes; np.ones(10**7);"
        "print(added_megabytes(lambda: np.ones(5 * 10**6).sum()))"
    )
    root = Path(__file__).parents[1]
    assert 38 < float(subprocess.check_output([sys.executable, "-c", program], cwd=root)) < 48
