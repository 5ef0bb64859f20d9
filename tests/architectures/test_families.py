import pytest

from llamaloom.modelfile import ModelFile
from llamaloom.plugins import installed_plugins
from llamaloom.testing import check_family
from tests.architectures.cases import CustomCase
from tests.architectures.families import CASES, prepared

TWO_WAYS = [pytest.param(name, False, id=name) for name in CASES]
THREE_WAYS = [
    pytest.param(name, True, id=f"{name}, with llama.cpp", marks=pytest.mark.peer)
    for name, case in CASES.items()
    if not case.unlike
]


@pytest.mark.parametrize(("name", "peer"), TWO_WAYS + THREE_WAYS)
def test_each_family_gives_its_references_numbers(name, peer, tmp_path):
    case = CASES[name]
    if isinstance(case, CustomCase):
        check_family(prepared(name, tmp_path)[1], peer=peer, folder=tmp_path)
    else:
        check_family(case.config(), model_class=case.model_class, peer=peer, folder=tmp_path)
    with ModelFile(tmp_path / "model.gguf") as file:
        assert file.metadata["general.architecture"] == case.architecture


def test_no_family_goes_unchecked_by_llama_cpp():
    offers = installed_plugins().architectures.offers
    ours = {n for n in offers if offers[n][0].distribution == "llamaloom-architectures"}
    ours = {name for name in ours if not name.startswith("clip-")}  # See tests/vision.
    ours -= {"eagle3", "gemma4-assistant"}  # See test_draft_models.py.
    ours.remove("phimoe")  # llama.cpp differs whatever the config. See test_phimoe.py.
    assert ours == {case.architecture for case in CASES.values() if not case.unlike}
