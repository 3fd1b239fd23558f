"""Has each process of a test session reuse what libraries work out alike in all of them.

`make test` links this file into .venv, with a .pth file that imports it only while TESTS_CACHE_DIR
is set. Nothing of Flash's own is kept, and the folder lasts for one session.
"""

# ruff: noqa: PTH105, PTH123
# Every process imports this, and few need pathlib.
import gc
import os
import sys
from importlib.machinery import PathFinder
from os import replace  # Before a test patches it.


def cached(function, key, codec="pickle"):
    """Each call gets its own copy of the result."""
    from contextlib import suppress
    from importlib.util import source_hash

    codec = __import__(codec)

    def call(*arguments, **options):
        name = repr((function.__qualname__, key(*arguments, **options)))
        path = f"{FOLDER}/{source_hash(name.encode()).hex()}"
        with suppress(OSError), open(path, "rb") as file:
            return codec.loads(file.read())
        result = function(*arguments, **options)
        # Some tests leave no room on the disk.
        with suppress(OSError):
            with open(draft := f"{path}.{os.urandom(8).hex()}", "wb") as file:
                codec.dump(result, file)
            replace(draft, path)
        return result

    return call


def compile_methods_once(dataclasses):
    """It writes and compiles each method of each class."""
    compiled = cached(lambda source: compile(source, "<string>", "exec"), str, "marshal")
    dataclasses.exec = lambda source, *scopes: exec(compiled(source), *scopes)


def list_packages_once(metadata):
    """transformers reads the metadata of everything that is installed."""
    metadata.packages_distributions = cached(
        metadata.packages_distributions,
        lambda: sorted({str(found._path) for found in metadata.distributions()}),
    )


def list_models_once(utils):
    """transformers reads the source of all its models."""
    listing = utils.define_import_structure
    from_cache = cached(listing, lambda path, prefix=None: (str(path), prefix))
    utils.define_import_structure = lambda path, prefix=None: (
        from_cache if "/models/__init__" in f"{path}/__init__" else listing
    )(path, prefix)


def merge_yaml_once(hydra):
    """Reading and merging verl's files is most of what composing its config takes."""

    def sources(repository):
        return [source.path for source in repository.get_sources()]

    repository, loader = hydra.ConfigRepository, hydra.ConfigLoaderImpl
    repository.load_config = cached(
        repository.load_config, lambda own, config_path: (sources(own), config_path)
    )
    loader._compose_config_from_defaults_list = cached(
        loader._compose_config_from_defaults_list,
        lambda _, defaults, repo: (sources(repo), defaults),
    )


def find_a_frames_module_by_name(inspect):
    """torch asks for it often, and inspect would go through all modules."""
    search = inspect.getmodule

    def getmodule(thing, _filename=None):
        if inspect.isframe(thing):
            return sys.modules.get(thing.f_globals.get("__name__"))
        return search(thing, _filename)

    inspect.getmodule = getmodule


PATCHES = {
    "dataclasses": compile_methods_once,
    "importlib.metadata": list_packages_once,
    "transformers.utils.import_utils": list_models_once,
    "hydra._internal.config_loader_impl": merge_yaml_once,
    "inspect": find_a_frames_module_by_name,
}


class PatchingFinder:
    def find_spec(self, name, path, target=None):
        if name not in PATCHES or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


FOLDER = os.environ["TESTS_CACHE_DIR"]
# pytest's workers import it under both of its names.
if not any(type(finder).__name__ == "PatchingFinder" for finder in sys.meta_path):
    sys.meta_path.insert(0, PatchingFinder())
    for name in PATCHES.keys() & sys.modules.keys():
        PATCHES[name](sys.modules[name])
    # As flash.startup does, for the processes that are not Flash's.
    gc.set_threshold(20_000, 20, 100)
