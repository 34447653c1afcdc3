"""Whether calling a module does anything but run its class's forward."""

import sys
from typing import Any

from torch import nn

from flashnorm.integrations.reading.graph import Graph, Known
from flashnorm.integrations.reading.source import REPLACED, closure_of, is_from
from flashnorm.integrations.reading.wrappers import wrapper_is_idle

WEIGHTS_WANTED = "attention weights were asked for"
_CAPTURING = "transformers.utils.output_capturing"
_KINDS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
_OBSERVERS = ("torch.utils.module_tracker",)  # FlopCounterMode's, which only note the running module's name


def _home(hook: Any) -> str:
    return str(getattr(getattr(hook, "__func__", hook), "__globals__", {}).get("__name__"))


def has_foreign_hooks(layer: nn.Module) -> bool:
    """Hooks that could change a call's arguments in place. Those of FSDP and of transformers' recorders do not."""
    hooks = (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())
    return any([not _home(hook).startswith(("torch.distributed.fsdp", _CAPTURING)) for hook in hooks])


def _is_idle_in_inference(hook: Any) -> bool:
    """Checkpointing and PEFT leave a hook on the embedding, which makes its result require a gradient."""
    marks_result = getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
    return _home(hook).startswith(("transformers.", "peft.", "trl.") if marks_result else ("flashnorm.", _CAPTURING))


def has_users_hooks(module: nn.Module) -> bool:
    """That could matter in a forward without gradients. Ours and transformers' recorders do not."""
    return not all(map(_is_idle_in_inference, (*module._forward_pre_hooks.values(), *module._forward_hooks.values())))


def global_obstacle(graph: Graph) -> str | None:
    home = graph.constant(nn.modules.module).source
    for kind in _KINDS:
        if graph.assume(hooks := f"{home}._global_{kind}"):
            keys = graph.assume_same(f"list({hooks})")
            if any(_home(graph.known(f"{hooks}[{key}]").value) not in _OBSERVERS for key in keys):
                return "a hook is registered for all modules"
    return None


def _watcher(graph: Graph, module: Known) -> str | None:
    """transformers never removes its recorders, which are idle unless this call asks for their output."""
    hooks = f"{graph.fields(module)}['_forward_hooks']"
    if not graph.assume(hooks):
        return None
    for index in range(graph.assume_same(f"len({hooks})")):
        hook = graph.hoisted(f"list({hooks}.values())[{index}]")
        if not is_from(hook.value, _CAPTURING, "output_capturing_hook"):
            return "has hooks"
        graph.assume_same(f"getattr({hook.source}, '__code__', None)")
        collector = f"{graph.constant(sys.modules[_CAPTURING]).source}._active_collector.get()"
        key = closure_of(hook.value)["key"]
        if graph.assume(f"{key!r} in ({collector} or ())"):
            return WEIGHTS_WANTED if key == "attentions" else f"has its {key} recorded"
    return None


def call_obstacle(graph: Graph, module: Known) -> str | None:
    """It completes a sentence that starts with the module's name."""
    fields = graph.fields(module)
    if type(module.value).__call__ is not nn.Module.__call__:
        return REPLACED
    is_idle = f"{graph.constant(wrapper_is_idle).source}({module.source}, layer)"
    if graph.assume(f"'forward' in {fields}") and not graph.assume(is_idle):
        return REPLACED
    others = " or ".join(f"{fields}['_{kind}']" for kind in _KINDS if kind != "forward_hooks")
    return "has hooks" if graph.assume(others) else _watcher(graph, module)
