from llamaloom.testing import tiny_config

pytest_plugins = ["llamaloom.testing.fixtures"]


def test_it_agrees_with_transformers_and_llama_cpp(check_family):
    assert check_family(tiny_config("arcee"))["prompt"] < 0.01
