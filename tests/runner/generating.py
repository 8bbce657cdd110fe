"""Generate with either runner through one function, whose callback may stop it."""

import ctypes

import nncompiler
from tests.runner.harness import CModel, Refused

_Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_void_p)


class _Generation(ctypes.Structure):
    """model_generation."""

    _fields_ = (
        ("max_tokens", ctypes.c_size_t),
        ("temperature", ctypes.c_double),
        ("top_k", ctypes.c_size_t),
        ("top_p", ctypes.c_double),
        ("seed", ctypes.c_uint64),
        ("stop", ctypes.POINTER(ctypes.c_int64)),
        ("stop_count", ctypes.c_size_t),
    )


def _ids(tokens):
    return (ctypes.c_int64 * len(tokens))(*tokens)


class CRunner:
    def __init__(self, library, bundle):
        self.model = CModel(library, bundle)
        self.new_state, self.close = self.model.new_state, self.model.__exit__

    def run_ahead(self):
        self.model.library.run_ahead(self.model.handle)

    def logits(self, ids, state=None):
        return self.model(ids, state=state)[0]

    def generate(self, ids, max_tokens, temperature=0, top_k=0, top_p=1, seed=0, state=None, stop=(), each=None):
        most, tokens, errors = -1 if max_tokens is None else max_tokens, [], []
        settings = _Generation(
            most, temperature, top_k, top_p, seed, None if stop is None else _ids(stop), len(stop or ())
        )

        def take(token, user):
            tokens.append(token)
            try:
                return bool(each and each(tokens))
            except BaseException as error:
                errors.append(error)
                return True

        arguments = _ids(ids), ctypes.c_size_t(len(ids)), ctypes.byref(settings), _Callback(take), None
        self.model.check(self.model.library.model_generate(self.model.handle, state and state.handle, *arguments))
        if errors:
            raise errors[0]
        return tokens


class PythonRunner:
    """Its errors are spelled as those of CModel."""

    def __init__(self, bundle):
        self.model = nncompiler.load(bundle)
        self.new_state, self.close = self.model.new_state, self.model.close

    def run_ahead(self):
        self.model._executable._ahead = 3

    def logits(self, ids, state=None):
        try:
            return self.model(ids, state=state)
        except nncompiler.InputError as error:
            raise Refused(f"status 3: {error}") from error

    def generate(self, ids, max_tokens, temperature=0, top_k=0, top_p=1, seed=0, state=None, stop=(), each=None):
        tokens = []
        try:
            for token in self.model.generate(ids, max_tokens, temperature, top_k, top_p, seed, state, stop):
                tokens.append(token)
                if each and each(tokens):
                    break
        except nncompiler.RunnerError as error:
            raise Refused(f"status {3 if isinstance(error, nncompiler.InputError) else 2}: {error}") from error
        return tokens
