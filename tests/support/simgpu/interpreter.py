import functools

from triton.runtime import interpreter


@functools.cache
def speed_up():
    """The interpreter patches `triton.language` on every nested call. Once a launch is enough."""
    patch, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def launch_afresh(self, *args, **kwargs):
        done.clear()
        return launch(self, *args, **kwargs)

    def call_nested(self, *args, **kwargs):
        if self.fn.__module__ not in done:
            done.add(self.fn.__module__)
            patch(self.fn)
        return self.rewrite()(*args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call_nested
