import os
from contextlib import ExitStack
from dataclasses import replace
from uuid import uuid4

import pytest

from flash.hardware.cards import own_cards
from flash.hardware.machine import local_gpus, usable_cpus, usable_memory, visible_cards
from flash.launch import planning
from flash.units import MIB

CARDS = """0, GPU-aaa, NVIDIA H100 80GB HBM3, 81559, 100, 9.0
1, GPU-bbb, NVIDIA Future 9, 20000, 0, 8.9
2, GPU-ccc, Tesla T4, 15360, 0, 7.5"""


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Puts a stand-in for nvidia-smi on the path. Call it to choose the visible cards."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvidia-smi").write_text(f"#!/bin/sh\necho '{CARDS}'\n")
    (tmp_path / "bin" / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return lambda visible: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)


@pytest.mark.parametrize(
    "visible, keys",
    [("1,0", ["NVIDIA Future 9", "h100"]), ("GPU-aa", ["h100"]), ("", []), ("-1,0", [])],
)
def test_only_visible_cards_count(cards, visible, keys):
    cards(visible)
    assert [gpu.key for gpu in local_gpus()] == keys


def test_an_unlisted_card_is_planned_from_its_properties(cards, project, flash):
    cards("1")
    planned = flash("plan", "grpo", "--json").json
    assert (planned["backend"], planned["gpu"]) == ("verl", "NVIDIA Future 9")
    assert planned["memory"]["capacity_bytes"] == 20000 * MIB


@pytest.mark.parametrize(
    "visible, words, message",
    [
        ("2", ["plan", "grpo"], "Set worker.backend=embedded"),
        ("0", ["plan", "grpo", "--gpus", "2"], "this machine has 1 NVIDIA GPU"),
        ("0", ["train", "grpo", "worker.gpu=b200"], "this machine has NVIDIA H100"),
        ("0", ["train", "grpo"], "pip install '.[gpu]'"),
        ("", ["train", "grpo", "worker.backend=verl"], "needs an NVIDIA GPU"),
    ],
)
def test_the_wrong_machine_is_refused(cards, project, flash, monkeypatch, visible, words, message):
    cards(visible)
    monkeypatch.setattr(planning, "find_spec", lambda _: None)
    monkeypatch.setenv("CC", "true")
    result = flash(*words)
    assert result.code == 2 and message in result.err


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": "1000"},
        {
            "cpu/cpu.cfs_quota_us": "100000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000",
        },
    ],
)
def test_a_containers_limits_win_over_the_hosts_size(tmp_path, files):
    unlimited = usable_cpus(tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cpus(tmp_path), usable_memory(tmp_path)) == (1, 1000)
    (tmp_path / "cpu.max").write_text("max 100000")
    (tmp_path / "cpu").mkdir(exist_ok=True)
    (tmp_path / "cpu" / "cpu.cfs_quota_us").write_text("-1")
    assert usable_cpus(tmp_path) == unlimited


def test_two_runs_take_different_cards_and_a_third_waits_for_one(cards, monkeypatch):
    def end_the_second(message):
        told.append(message)
        second.close()

    cards("0,1")
    # A claim holds for the whole machine, on which other tests may be running.
    unique, told = [replace(card, uuid=uuid4().hex) for card in visible_cards()], []
    monkeypatch.setattr("flash.hardware.cards.visible_cards", lambda: unique)
    with own_cards(1, False, told.append), ExitStack() as second:
        assert [gpu.key for gpu in local_gpus()] == ["h100"]
        second.enter_context(own_cards(1, False, told.append))
        assert [gpu.name for gpu in local_gpus()] == ["NVIDIA Future 9"] and not told
        with own_cards(1, False, end_the_second):
            assert [gpu.name for gpu in local_gpus()] == ["NVIDIA Future 9"]
        with own_cards(2, True, told.append):
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "1,0"
    with own_cards(2, False, told.append):
        assert len(local_gpus()) == 2
    assert len(told) == 1 and "hold 2 of this machine's 2" in told[0]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1"
