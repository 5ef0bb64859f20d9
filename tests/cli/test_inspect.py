import re

from tests.cli import llamaloom


def test_a_model_is_summed_up(small_file):
    said = llamaloom("inspect", small_file).stdout
    assert "llama, 2.6 M parameters, 5.0 MiB in 39 tensors (30 F16, 9 F32)" in said


def test_the_plan_shows_plugins_places_memory_and_reasons(experts_file, workers):
    flags = "--rpc", workers, "-ts", "1,1", "-ngl", 4, "-ncmoe", 2, "-c", 1024, "--no-repack"
    done = llamaloom("inspect", experts_file, "--plan", "--device", "RPC0,RPC1", *flags)
    assert done.returncode == 0
    for line in (
        r"architecture +llama +llamaloom-architectures",
        r"backend +rpc +llamaloom-backend-rpc",
        r"blk\.1 +\d matrices on RPC0; experts on CPU +RPC0, F16, flash attention",
        r"blk\.3 +RPC1 ",
        rf"RPC1 +{workers.split(',')[1]} +6\.6 +0\.5 ",
        r"4 of 5 layers go to GPUs, as asked",
    ):
        assert re.search(line, done.stdout), done.stdout


def test_a_plan_that_does_not_fit_is_shown_and_fails(small_file, workers):
    done = llamaloom(
        "inspect", "-m", small_file, "--plan", "--rpc", workers, "-ngl", 9, "-c", 1 << 21
    )
    assert done.returncode == 1
    assert "Memory" in done.stdout
    assert re.search(r"does not fit: RPC\d .* needs [\d,]+ MiB", done.stderr)


def test_flags_that_turn_offloading_off_are_known(small_file):
    done = llamaloom("inspect", small_file, "--plan", "-nkvo", "--no-op-offload", "-dev", "none")
    assert (done.returncode, done.stderr) == (0, "")
    assert "No GPU was asked for" in done.stdout
