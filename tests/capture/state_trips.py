"""Run by test_global_state.py: takes the global state and applies it, each in a fork of a process that is new."""

import json
import os
import random
import re
import sys
import traceback
import warnings

import torch

from reprokit.capture.global_state import GlobalState, describe_defaults
from reprokit.protocol.jobs import DescribeDefaults
from reprokit.render.expressions import Expressions
from reprokit.worker.constants import to_data

SETTINGS = ["", "cudnn.", "cuda.matmul.", "cudnn.conv.", "cudnn.rnn.", "mkldnn."]
SETTINGS += [f"mkldnn.{op}." for op in ("matmul", "conv", "rnn")]
PRECISION_GETTERS = [
    *(f"torch.backends.{name}fp32_precision" for name in SETTINGS),
    "torch.get_float32_matmul_precision()",
    "torch.backends.cuda.matmul.allow_tf32",
    "torch.backends.cudnn.allow_tf32",
]
PRECISION_SETTERS = [
    *(f"torch.backends.{name}fp32_precision = {value!r}" for name in SETTINGS for value in ("none", "ieee", "tf32")),
    *(f"torch.backends.{name}fp32_precision = 'bf16'" for name in SETTINGS if not name.startswith("cud")),
    *(f"torch.backends.mkldnn.set_flags(_fp32_precision={value!r})" for value in ("ieee", "bf16")),
]
OLDER_SETTERS = [
    *(f"torch.set_float32_matmul_precision({level!r})" for level in ("highest", "high", "medium")),
    *(f"torch.backends.{name}.allow_tf32 = {value}" for name in ("cudnn", "cuda.matmul") for value in (True, False)),
]


def forked(function, *arguments):
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            result = function(*arguments)
        except BaseException:
            result = {"error": traceback.format_exc()}
        with open(writer, "w") as pipe:
            json.dump(result, pipe)
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        result = json.load(pipe)
    os.waitpid(pid, 0)
    return result


def statements(state):
    return [line.text for line in state.changes(lambda value: Expressions().value(to_data(value)), print)]


def show(getters):
    shown = []
    for getter in getters:
        try:
            shown.append(repr(eval(getter)))
        except RuntimeError:
            shown.append("raises")
    return shown


def take(code, getters):
    early = GlobalState()
    exec(code)
    early.look()
    return {"all": statements(GlobalState(baseline=False)), "early": statements(early), "shown": show(getters)}


def apply(lines, getters):
    exec("\n".join(lines))
    return show(getters)


def trip(code, getters, defaults):
    taken = forked(take, code, getters)
    if "error" in taken:
        return taken
    late = [line for line in taken["all"] if line not in defaults]
    return {**taken, "code": code, "late": late, "applied": forked(apply, late, getters)}


def precision_trips(defaults, mixes):
    rng = random.Random(0)
    codes = ["pass", *PRECISION_SETTERS, *OLDER_SETTERS]
    for _ in range(mixes):
        mix = rng.sample(PRECISION_SETTERS, rng.randint(1, 3)) + rng.sample(OLDER_SETTERS, rng.randint(0, 2))
        codes.append("\n".join(rng.sample(mix, len(mix))))
    return [trip(code, PRECISION_GETTERS, defaults) for code in codes]


def setters_called():
    """The functions that the statements for all flags reach."""
    torch._C._set_sm_carveout_experimental(8)
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.fp32_precision = "ieee"
    lines, called = statements(GlobalState(baseline=False)), set()
    sys.setprofile(lambda frame, event, arg: called.add(arg.__name__ if event == "c_call" else frame.f_code.co_name))
    exec("\n".join(lines))
    sys.setprofile(None)
    return sorted(called)


def setters():
    found = [name for name in dir(torch._C) if re.match(r"_set_|_cuda_set_", name)]
    found += [name for name in dir(torch) if name.startswith("set_")]
    for path, module in list(sys.modules.items()):
        if path.startswith("torch.backends"):
            for name, value in {**vars(getattr(module, "m", module)), **vars(type(module))}.items():
                is_property = type(value).__name__ in ("ContextProp", "_QEngineProp")
                if is_property or re.match(r"(set|enable|allow|preferred)_|\w+_workspace_size$", name):
                    found.append(f"{path}.{name}")
                elif type(value).__name__ == "_FP32Precision":
                    found.append(f"{path}.{name}.fp32_precision")
    return found


def effects_of_looking():
    def everything():
        modules = [module for module in list(sys.modules.values()) if type(module).__name__.endswith("ModuleInstance")]
        entries = [entry.user_override for module in modules for entry in module._config.values()]
        overrides = [id(entry.get() if type(entry).__name__ == "ContextVar" else entry) for entry in entries]
        return set(sys.modules), overrides, show(PRECISION_GETTERS), torch.cuda.is_initialized()

    torch.backends.fp32_precision = "bf16"  # the older getters now raise, which is the slow way
    before = everything()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        state = GlobalState(baseline=False)
        for _ in range(3):
            state.look()
    return {"same": everything() == before, "warned": [str(w.message) for w in warned]}


def config_entries():
    modules = {name: module for name, module in sys.modules.items() if type(module).__name__.endswith("ModuleInstance")}
    return [f"{name}.{key}" for name, module in modules.items() for key in module._config]


def main(request):
    defaults = forked(lambda: [statement.text for statement in describe_defaults(DescribeDefaults())])
    results = {"precision": precision_trips(defaults, request["mixes"]), "looks": [forked(effects_of_looking)]}
    import torch._dynamo
    import torch._inductor.config  # noqa: F401

    results["looks"].append(forked(effects_of_looking))
    results["cases"] = {name: trip(code, [getter], defaults) for name, (code, getter) in request["cases"].items()}
    results["new"] = {name: forked(show, [getter]) for name, (_, getter) in request["cases"].items()}
    results.update(setters=setters(), called=forked(setters_called), entries=config_entries())
    print(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
