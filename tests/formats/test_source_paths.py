import pytest

from ircli.formats.source_paths import portable_path


@pytest.mark.parametrize(
    ("path", "portable"),
    [
        ("/home/user/project/model.py", "model.py"),
        ("/home/user/project/layers/__init__.py", "layers/__init__.py"),
        ("~/model.py", "model.py"),
        ("../../home/user/model.py", "model.py"),
        ("file:///home/user/model.py", "model.py"),
        (r"C:\Users\user\model.py", "model.py"),
        (r"\\server\share\model.py", "model.py"),
        ("/opt/env/lib/python3.12/site-packages/flax/linen/linear.py", "flax/linen/linear.py"),
        (r"D:\env\Lib\site-packages\flax\linen\linear.py", "flax/linen/linear.py"),
        ("/usr/lib/python3/dist-packages/flax/core.py", "flax/core.py"),
        ("models/llama.py", "models/llama.py"),
        ("<stdin>", "<stdin>"),
    ],
)
def test_a_path_names_no_folder_of_one_machine(path, portable):
    assert portable_path(path) == portable
