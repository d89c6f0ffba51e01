import io
import json
import re
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import pgtorch as pg
from pgtorch.figures.policy import pixels

from support import close, python, run, uniform


@contextmanager
def tensorboard():
    """Yields get(route, body), from a real server of runs/."""
    command = python(
        "-m", "tensorboard.main", "--logdir", "runs", "--host", "127.0.0.1", "--port", 0, "--load_fast=false"
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(
                found[0] for line in server.stderr if (found := re.findall(r"http://127\.0\.0\.1:\d+", line))
            )
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def get(route, body=None):
                query = "" if body is None else "?" + urllib.parse.urlencode({"request": json.dumps(body)})
                with opener.open(f"{address}/data/{route}{query}", timeout=30) as reply:
                    return reply.read() if "individual" in route else json.load(reply)

            yield get
        finally:
            server.kill()


@pytest.mark.slow
def test_hparams_sort_and_filter_settings_that_some_runs_leave_unset():
    for out, words in {"a": [], "b": ["--horizon", 50, "--weights", 3], "c": ["--horizon", 7]}.items():
        assert run("train", "--gradient", "reinforce", "--updates", 0, *words, "--out", f"runs/{out}") == 0
    with tensorboard() as get:

        def horizons(**column):
            query = {"allowedStatuses": ["STATUS_SUCCESS"], "sliceSize": 9, "colParams": [column]}
            return [
                group["hparams"].get("horizon")
                for group in get("plugin/hparams/session_groups", query)["sessionGroups"]
            ]

        for _ in range(300):
            if len(get("plugin/scalars/tags")) == 3:
                break
            time.sleep(0.1)
        time.sleep(0.3)
        assert horizons(hparam="horizon", order="ORDER_ASC") == [7, 50, None]
        assert horizons(
            hparam="horizon", filterInterval={"minValue": 9, "maxValue": 99}, excludeMissingValues=True
        ) == [50]
        assert horizons(hparam="weights", order="ORDER_ASC")[0] == 50
        columns = get("plugin/hparams/experiment", {"includeMetrics": True})
        assert {own["name"] for own in columns["hparamInfos"] if own.get("differs")} == {"horizon", "weights"}
        assert [own["name"]["tag"] for own in columns["metricInfos"][:2]] == ["Progress/gap", "Progress/objective"]


@pytest.mark.slow
def test_a_real_server_shows_a_resumed_run():
    Path(name := "<b>*map*.txt").write_text("S.G")
    assert run("train", "--env", name, "--gradient", "reinforce", "--updates", 105, "--out", "runs/a") == 0
    assert run("train", "--resume", "runs/a", "--updates", 130) == 0
    history = pg.load_run("runs/a").history
    with tensorboard() as get:
        for _ in range(300):
            if (
                get("plugin/scalars/tags").get("a")
                and get("plugin/scalars/scalars?run=a&tag=objective/gap")[-1][1] == 130
            ):
                break
            time.sleep(0.1)
        time.sleep(0.3)
        _, steps, gaps = zip(*get("plugin/scalars/scalars?run=a&tag=objective/gap"), strict=True)
        assert list(steps) == history["update"].tolist() == [*range(101), 110, 120, 130]
        close(gaps, history["gap"], rtol=1e-6)
        assert get("runs") == ["a"] and len(get("plugin/scalars/tags")["a"]) == 13
        images = get("plugin/images/images?run=a&tag=pictures/values")
        assert [image["step"] for image in images] == [0, 10, 100, 130]
        assert Image.open(io.BytesIO(get("plugin/images/individualImage?" + images[-1]["query"]))).width == 400
        statuses = ["STATUS_UNKNOWN", "STATUS_SUCCESS", "STATUS_RUNNING"]
        (group,) = get("plugin/hparams/session_groups", {"allowedStatuses": statuses, "sliceSize": 9})["sessionGroups"]
        assert (group["hparams"]["gradient"], group["hparams"]["gamma"]) == ("reinforce", 0.9)
        assert "updates" not in group["hparams"]  # it would still be the first leg's
        assert "objective/sampled" in json.dumps(get("plugin/custom_scalars/layout"))
        assert "&lt;b&gt;*map*.txt" in get("plugin/text/text?run=a&tag=settings/text_summary")[0]["text"]


@pytest.mark.parametrize(("world", "images"), [("CliffWalking-v1", 3), ("Taxi-v4", 1)])
def test_grids_are_drawn_as_grids_and_other_worlds_as_charts(world, images):
    mdp = pg.make_mdp(world)
    assert sum(len(axes.images) for axes in pg.plot_policy(mdp, uniform(mdp)).axes) == images


def test_the_picture_holds_the_values(grid):
    (axes,) = (axes for axes in pg.plot_policy(grid, uniform(grid), 0.5).axes if axes.get_title().startswith("Value"))
    close(axes.images[0].get_array().filled().ravel(), pg.state_values(grid, uniform(grid), 0.5))


def test_a_policy_finer_than_the_pixels_shows_no_false_pattern():
    figure = pg.plot_policy(None, torch.eye(2).repeat(300, 1))
    left, bottom, right, top = figure.axes[0].get_window_extent().extents.astype(int)
    row = pixels(figure)[-(3 * bottom + top) // 4, left + 8 : right - 8].astype(int)
    assert np.ptp(row, axis=0).max() < 10
