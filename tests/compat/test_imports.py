def test_numpy_callers_never_load_torch(run_python):
    code = (
        "import sys, nopad; x = nopad.Ragged.from_list([[1.0, 2.0]]); "
        "nopad.compat.paddle.sequence_pool(nopad.sequence_reverse(x), 'sum'); "
        "nopad.compat.mxnet.dot([1.0], [2.0]); print('torch' in sys.modules)"
    )
    assert run_python("-c", code).strip() == "False"
