"""Generated `jax.numpy` programs: the interpreter agrees with `jax.jit`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import linalg, special, stats

from graph.expressions import EXPRESSIONS, OPTIONS, Accuracy
from upix.graph import Program, constant, evaluate, record, variable

# The optimization passes start at 32, 64 and 96 elements.
SHAPES = [(3, 4), (3, 4), (1, 5), (5, 7), (8, 12), (8, 12), (10, 10), (1, 99), (0, 40), (40, 0)]
DTYPES = {
    "xyz": ["float64", "float64", "float64", "float32"],
    "ij": OPTIONS["integer_type"],
    "km": ["int64", "int32", "int8", "uint8"],
    "pq": ["bool"],
    "cd": ["complex128"],
}
OPERAND_GROUPS = {letter: group for group in DTYPES for letter in group}
RESULT_GROUPS = {"f": "xyz", "i": "ij", "u": "ij", "b": "pq", "c": "cd"}
BATCH_SIZE, STEP_COUNT, PROGRAMS_PER_JIT = 5, 6, 8
TOLERANCES = {"float32": 1e-4, "float64": 1e-10}


def make_finite(array):
    return jnp.where(abs(array) < 9, array, 1)


def make_gram_matrix(array):
    """Return a well-conditioned positive definite matrix."""
    finite = make_finite(array)
    return finite @ finite.T / array.size + 9 * np.eye(len(array), dtype=array.dtype)


NAMESPACE = {
    "jax": jax, "jnp": jnp, "lax": jax.lax, "nn": jax.nn, "linalg": linalg, "special": special,
    "stats": stats, "make_finite": make_finite, "make_gram_matrix": make_gram_matrix,
    "triangular_solve": jax.lax.linalg.triangular_solve,
}  # fmt: skip


class Value(NamedTuple):
    name: str
    shape: tuple
    dtype: np.dtype
    group: str
    accuracy: Accuracy
    #: The floating-point type of least precision that the value was computed in.
    precision: str


@functools.cache
def get_names(source):
    """Return the global names in `source`, including those in its lambdas."""
    code = compile(source, "<expression>", "eval")
    lambdas = [part for part in code.co_consts if hasattr(part, "co_names")]
    return list(dict.fromkeys(name for part in (code, *lambdas) for name in part.co_names))


def draw_array(rng, group, dtype, shape):
    """Draw from few distinct values, so that ties are common, and mix in extreme ones."""
    if group == "pq":
        return rng.random(shape) < rng.choice([0.0, 0.5, 0.5, 0.9, 1.0])
    if group == "cd":
        parts = draw_array(rng, "xyz", "float64", (*shape, 2))
        return parts.view(dtype).reshape(shape)
    if group == "xyz":
        common, extreme = np.arange(-6, 7) / 2, [0.0, -0.0, np.inf, -np.inf, np.nan]
        extreme = rng.choice(extreme, rng.integers(1, 4))
    else:
        common = np.arange(0 if np.dtype(dtype).kind == "u" else -4, 5)
        extreme = [np.iinfo(dtype).min, np.iinfo(dtype).max] if group == "ij" else [12, 127]
    is_extreme = rng.random(shape) < rng.choice([0.0, 0.02, 0.3, 0.9] if shape[1:] else [0.5])
    return np.where(is_extreme, rng.choice(extreme, shape), rng.choice(common, shape)).astype(dtype)


class GeneratedProgram:
    """A random composition of `expressions`, with a batch of values for each input."""

    def __init__(self, rng, expressions, shape):
        self.rng, self.shape = rng, shape
        self.values, self.steps, self.inputs, self.constants = [], [], {}, {}
        self.rejected = [each for each in expressions if not self.add_step(each)]
        used = {name for _, _, operands, _ in self.steps for name in operands.values()}
        results = {name for name, *_ in self.steps}
        self.outputs = [
            value
            for value in self.values
            if value.name in results and (value.name not in used or rng.random() < 0.2)
        ]

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def add_input(self, group):
        row_count, column_count = self.shape
        shape = self.choose([(), (column_count,), (row_count, 1), self.shape, self.shape])
        name, dtype = f"v{len(self.values)}", self.choose(DTYPES[group])
        batch = draw_array(self.rng, group, dtype, (BATCH_SIZE, *shape))
        if self.rng.random() < 0.3:
            self.constants[name] = np.asarray(batch[0])
        else:
            self.inputs[name] = batch
        precision = "float32" if dtype == "float32" else "float64"
        self.values.append(Value(name, shape, batch.dtype, group, Accuracy.BITWISE, precision))
        return self.values[-1]

    def choose_operand(self, group, accuracy, taken):
        candidates = [
            value
            for value in self.values
            if value.group == group and value.accuracy >= accuracy and value not in taken
        ]
        if not candidates or self.rng.random() < 0.2:
            return self.add_input(group)
        return candidates[-1] if self.rng.random() < 0.6 else self.choose(candidates)

    def add_step(self, expression):
        """Append `expression`, unless JAX rejects it, as it does the `argmax` of an empty axis."""
        names, operands = get_names(expression.source), {}
        options = {name: self.choose(OPTIONS[name]) for name in names if name in OPTIONS}
        for name in names:
            if group := OPERAND_GROUPS.get(name.lower()) if name != "T" else None:
                taken = operands.values()
                operands[name] = self.choose_operand(group, expression.operand_accuracy, taken)
        structs = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in operands.items()}
        try:
            result = jax.eval_shape(functools.partial(self.apply, expression, options), structs)
        except (TypeError, ValueError, IndexError, ZeroDivisionError):
            return False
        is_float = result.dtype.kind in "fc"
        accuracy = min([expression.result_accuracy, *(x.accuracy for x in operands.values())])
        precisions = [x.precision for x in operands.values()]
        is_single = "float32" in precisions or result.dtype == "float32"
        family = [(), self.shape[1:], (1, 1), (1, self.shape[1]), (self.shape[0], 1), self.shape]
        value = Value(
            f"v{len(self.values)}",
            result.shape,
            result.dtype,
            RESULT_GROUPS[result.dtype.kind] if result.shape in family else "",
            accuracy if is_float else Accuracy.BITWISE,
            "float32" if is_float and is_single else "float64",
        )
        self.values.append(value)
        operand_names = {name: operand.name for name, operand in operands.items()}
        self.steps.append((value.name, expression, operand_names, options))
        return True

    def apply(self, expression, options, operands):
        arrays = {
            name: jnp.broadcast_to(array, self.shape) if name.isupper() else jnp.asarray(array)
            for name, array in operands.items()
        }
        return eval(expression.source, NAMESPACE | options | arrays)

    def __call__(self, inputs, constants):
        arrays = inputs | constants
        for result, expression, operands, options in self.steps:
            operands = {name: arrays[source] for name, source in operands.items()}
            arrays[result] = self.apply(expression, options, operands)
        return [arrays[output.name] for output in self.outputs]

    def __str__(self):
        lines = [
            f"{x.name}: {x.dtype}{list(x.shape)}{' constant' * (x.name in self.constants)}"
            for x in self.values
            if x.name in self.inputs | self.constants
        ]
        lines += [
            f"{name} = {e.source}  {given | options}" for name, e, given, options in self.steps
        ]
        return "\n".join([f"shape {self.shape}", *lines])


def run_jitted(programs):
    """Return each program's outputs on its batch. One compilation serves them all."""

    def run_all(arguments):
        return [
            jax.vmap(program, (0, None), axis_size=BATCH_SIZE)(*own)
            for program, own in zip(programs, arguments, strict=True)
        ]

    arguments = [(program.inputs, program.constants) for program in programs]
    lowered = jax.jit(run_all).lower(arguments)
    return lowered.compile({"xla_backend_optimization_level": 0})(arguments)


def run_interpreted(program):
    """Yield a label, the batch elements and the outputs for each way to interpret `program`."""
    variables = {name: variable(name, x.shape[1:], x.dtype) for name, x in program.inputs.items()}
    constants = jax.tree.map(constant, program.constants)
    interpreted = Program(list(variables.values()), record(program, variables, constants))
    # Otherwise a program with several operations that NumPy lacks would be compiled whole.
    interpreted.interpretable = True
    for label, elements in [("batch", slice(None)), ("one element", slice(1, 2))]:
        yield label, elements, interpreted(*(x[elements] for x in program.inputs.values()))
    folded = record(
        program, {name: constant(x[2]) for name, x in program.inputs.items()}, constants
    )
    yield "folded", slice(2, 3), [np.moveaxis(x, -1, 0) for x in evaluate(folded, {})]


def assert_matches(actual, expected, value):
    assert (actual.dtype, actual.shape[1:]) == (expected.dtype, expected.shape[1:])
    actual = np.broadcast_to(actual, expected.shape)
    if value.accuracy == Accuracy.ROUNDED:
        tolerance = TOLERANCES[value.precision]
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
        return
    np.testing.assert_array_equal(actual, expected)
    if value.accuracy == Accuracy.BITWISE and actual.dtype.kind == "f":
        is_zero = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[is_zero]), np.signbit(expected[is_zero]))


def generate_programs(seed):
    """Return programs that together use every expression."""
    rng = np.random.default_rng(seed)
    pending = [EXPRESSIONS[index] for index in rng.permutation(len(EXPRESSIONS))]
    programs = []
    while pending:
        assert len(programs) < len(EXPRESSIONS), f"JAX always rejects {pending}"
        shape = SHAPES[rng.integers(len(SHAPES))]
        programs.append(GeneratedProgram(rng, pending[:STEP_COUNT], shape))
        # An empty program checks no values, so its expressions are used again.
        retried = programs[-1].rejected if all(shape) else pending[:STEP_COUNT]
        pending = pending[STEP_COUNT:] + retried
    return programs


def check_programs(seed):
    programs, failures = generate_programs(seed), []
    for start in range(0, len(programs), PROGRAMS_PER_JIT):
        group = programs[start : start + PROGRAMS_PER_JIT]
        for program, expected in zip(group, run_jitted(group), strict=True):
            label = "recording"
            try:
                for mode, elements, outputs in run_interpreted(program):
                    for value, *pair in zip(program.outputs, outputs, expected, strict=True):
                        label = f"{value.name}, {mode}"
                        assert_matches(pair[0], np.asarray(pair[1])[elements], value)
                    label = f"after {mode}"
            except Exception as error:
                failures.append(f"{program}\n{label}: {type(error).__name__}: {error}")
    assert not failures, "\n\n".join(failures)


def test_interpreter_matches_jit(x64):
    check_programs(seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 21))
def test_interpreter_matches_jit_on_more_programs(seed, x64):
    check_programs(seed)
