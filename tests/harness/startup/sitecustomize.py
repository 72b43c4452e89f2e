"""Python runs this in every process that a test starts, to change how a few modules are imported."""

import importlib.machinery
import sys

# Keras imports these where it finds them, for parts that no test uses, and they take a third of a rank's start.
_NOT_NEEDED = {
    "keras.src.utils.audio_dataset_utils": "scipy.signal",
    "keras.src.visualization.plot_bounding_box_gallery": "matplotlib",
    "keras.src.visualization.plot_image_gallery": "matplotlib",
    "keras.src.wrappers.fixes": "sklearn",
    "keras.src.wrappers.sklearn_wrapper": "sklearn",
    "keras.src.wrappers.utils": "sklearn",
}


class _WithoutTf32(importlib.machinery.SourceFileLoader):
    """No variable switches TF32 off for the matrix products that XLA compiles itself."""

    def exec_module(self, module):
        super().exec_module(module)
        module.enable_tensor_float_32_execution(False)


class _WithoutExtra(importlib.machinery.SourceFileLoader):
    """Hides a package from this one module. Any other can still import it."""

    def exec_module(self, module):
        if (extra := _NOT_NEEDED[self.name]) in sys.modules:
            return super().exec_module(module)
        sys.modules[extra] = None
        try:
            super().exec_module(module)
        finally:
            del sys.modules[extra]


_LOADERS = {"tensorflow.python.framework.config": _WithoutTf32, **dict.fromkeys(_NOT_NEEDED, _WithoutExtra)}


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in _LOADERS or (spec := importlib.machinery.PathFinder.find_spec(name, path)) is None:
            return None
        spec.loader = _LOADERS[name](name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder)
