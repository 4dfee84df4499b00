def test_workers_take_the_gpus_in_turn(pool, monkeypatch):
    shown = []
    monkeypatch.setattr(pool, "_gpus", None)
    monkeypatch.setattr(pool, "fork", lambda env, output, warm, environment: (shown.append(environment), False))
    pool.spread_over(["2", "5"])
    for gpu in (True, False, True, True):
        pool._new(((), "", gpu), inductor=False)
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in shown] == ["2", "", "5", "2"]
