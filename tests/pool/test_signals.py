"""A signal reaches the program as it was sent, once, and the program takes the time that it needs."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

JOB = """
import os, signal, sys, time

def note(number, frame):
    print(name, signal.Signals(number).name, file=open("received", "a"), flush=True)
    time.sleep({seconds})
    print(name, "saved", file=open("received", "a"), flush=True)
    sys.exit(7)

for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, note)
name = "parent" if os.fork() else "child"
if name == "child":
    open("ready", "w")
time.sleep(200)
"""
RECORD, PYTHON = ("record", "recording", "--"), (sys.executable, "job.py")


def start(user, *arguments, seconds=1):
    user.write(JOB.format(seconds=seconds), "job.py")
    process = user.start("-m", "reprokit", *arguments, start_new_session=True)
    wait_until(lambda: Path("ready").exists())
    return process


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def received(process):
    process.communicate(timeout=100)
    return sorted(Path("received").read_text().splitlines()), process.returncode


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGHUP", "SIGINT"])
def test_record_ends_as_the_program_does(user, name):
    (process := start(user, *RECORD, *PYTHON)).send_signal(signal.Signals[name])
    assert received(process) == ([f"parent {name}", "parent saved"], 7)


def test_check_waits_for_a_slow_checkpoint(user):
    (process := start(user, "check", "--", *PYTHON, seconds=7)).terminate()
    assert received(process) == (["parent SIGTERM", "parent saved"], 130)


def test_a_signal_for_the_group_reaches_the_programs_group(user):
    os.killpg((process := start(user, *RECORD, *PYTHON)).pid, signal.SIGINT)
    assert received(process) == (["child SIGINT", "child saved", "parent SIGINT", "parent saved"], 7)


def test_a_signal_for_every_process_is_not_sent_again(user):
    process = start(user, *RECORD, *PYTHON)
    for each in [supervisor := psutil.Process(process.pid), *supervisor.children(recursive=True)]:
        each.send_signal(signal.SIGUSR1)
    assert received(process) == (["child SIGUSR1", "child saved", "parent SIGUSR1", "parent saved"], 7)


def test_the_python_under_a_shell_gets_its_time(user):
    (process := start(user, *RECORD, "sh", "-c", '"$@"; true', "sh", *PYTHON)).terminate()
    assert received(process) == (["child SIGTERM", "child saved", "parent SIGTERM", "parent saved"], 143)


@pytest.mark.parametrize("command", [RECORD, ("check", "--")], ids=["record", "check"])
def test_a_second_ctrl_c_ends_everything(user, command):
    (process := start(user, *command, *PYTHON, seconds=200)).send_signal(signal.SIGINT)
    wait_until(Path("received").exists)
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    assert received(process) == (["parent SIGINT"], 130)
