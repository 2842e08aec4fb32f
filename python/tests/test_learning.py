"""The learning experiment runs on a replica, which must go on agreeing with real trials."""

import subprocess
import sys

from support import ROOT


def test_a_training_step_on_real_trials_is_the_replicas():
    arguments = ["check", "--arm", "localized, strict", "--family", "either", "--trials", "16"]
    done = subprocess.run(
        [sys.executable, "-B", ROOT / "bench/learning/main.py", *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "The replica agrees" in done.stdout
