"""Random stencil programs. Their values stay small whole numbers, so any difference is a bug."""

import math

import torch
import torch.nn.functional as F
from stencil.harness import whole_numbers

SHAPES = [(70,), (700,), (13, 41), (37, 140), (131, 24), (3, 19, 70), (20, 35, 2), (9, 10, 21)]
SHAPES += [(2, 5, 6, 18)]


class Program:
    """A random program. Each statement runs as it is generated, so the next can fit its shapes."""

    def __init__(self, random, device, statements, shapes=SHAPES):
        self.random, self.lines, self.values = random, [], {}
        shape = random.choice(shapes)
        dtype = random.choice([torch.float32, torch.float64])
        self.inputs = {}
        for number in range(random.randint(1, 3)):
            self.inputs[f"u{number}"] = self._input(shape, dtype, device, number)
        self.values = {name: tensor.cpu().clone() for name, tensor in self.inputs.items()}
        self.fields = list(self.values)
        writers = [getattr(self, name) for name in dir(self) if name.startswith("write_")]
        writers += [self.write_stencil] * 8 + [self.write_arithmetic] * 3
        for _ in range(statements):
            random.choice(writers)(self.pick())
        results = dict.fromkeys([self.fields[-1], self.pick(), self.pick()])
        returned = ", ".join(f"{name} + 1" if name in self.inputs else name for name in results)
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return {returned}"])
        self.text = f"def program({', '.join(self.inputs)}, dt):\n{body}"
        namespace = {"torch": torch, "F": F}
        exec(self.text, namespace)
        self.function, self.arguments = namespace["program"], (*self.inputs.values(), 2.0)

    def _input(self, shape, dtype, device, seed):
        options = {"dtype": dtype, "device": device, "seed": seed}
        layout = self.random.choice(["plain", "plain", "plain", "transposed", "window"])
        if layout == "transposed":
            return whole_numbers(*shape[::-1], **options).permute(*reversed(range(len(shape))))
        if layout == "window":
            padded = whole_numbers(*(n + 3 for n in shape), **options)
            return padded[tuple(slice(1, -2) for _ in shape)]
        return whole_numbers(*shape, **options)

    def run(self, line):
        self.lines.append(line)
        exec(line, {"torch": torch, "F": F, "dt": 2.0}, self.values)

    def define(self, expression):
        name = f"v{len(self.lines)}"
        self.run(f"{name} = {expression}")
        self.fields.append(name)
        self.shrink(name)
        return name

    def shrink(self, name):
        if self.values[name].abs().max() > 60:
            self.run(f"{name} -= 16 * torch.floor({name} / 16)")

    def pick(self):
        return self.random.choice(self.fields[-2:] if self.random.random() < 0.7 else self.fields)

    def shape(self, name):
        return tuple(self.values[name].shape)

    def axis(self, name):
        dim = self.random.randrange(len(self.shape(name)))
        return dim, self.shape(name)[dim]

    def fitted(self, shape):
        """Some field, cropped to a shape."""
        fits = [
            name
            for name in self.fields
            if len(self.shape(name)) == len(shape) and all(map(int.__ge__, self.shape(name), shape))
        ]
        name = self.random.choice(fits)
        starts = [
            self.random.randint(0, a - b) for a, b in zip(self.shape(name), shape, strict=True)
        ]
        return f"{name}[{', '.join(f'{s}:{s + n}' for s, n in zip(starts, shape, strict=True))}]"

    def write_arithmetic(self, x):
        y = self.fitted(self.shape(x))
        formulas = [
            f"{x} * {y} - {x}",
            f"{x} + dt * {y}",
            f"torch.where({x} > {y}, {x} - 1, 2 * {y})",
            f"torch.maximum({x}, {y}) - {y}.abs()",
            f"({x}.long() * 3 + ({y} > 0)).to({x}.dtype)",
        ]
        self.define(self.random.choice(formulas))

    def write_stencil(self, x):
        random, shape = self.random, self.shape(x)
        dims = [dim for dim, n in enumerate(shape) if n > 4 and random.random() < 0.8]
        r = random.choice([1, 1, 2])
        kind = random.choice(["roll", "roll", "valid", "cat", "constant", "edge", "interior"])
        if kind == "roll":
            terms = [f"{x}.roll({r}, {dim}) - 2 * {x}.roll(-1, {dim})" for dim in dims]
            self.define(" + ".join([f"{x} * {x}", *terms]))
            return
        padded = x
        for dim in dims if kind in ("cat", "constant") else ():
            ends = f"{padded}.narrow({dim}, -{r}, {r})", f"{padded}.narrow({dim}, 0, {r})"
            widths = (0, 0) * (len(shape) - 1 - dim) + (r, r)
            joined = f"torch.cat([{ends[0]}, {padded}, {ends[1]}], {dim})"
            padded = self.define(joined if kind == "cat" else f"F.pad({padded}, {widths}, value=3)")
        if kind == "edge" and len(shape) < 4:
            widths = sum(((r * (dim in dims),) * 2 for dim in reversed(range(len(shape)))), ())
            mode = random.choice(["reflect", "replicate", "circular"])
            padded = self.define(f"F.pad({x}[None, None], {widths}, mode={mode!r})[0, 0]")

        def window(moved=None, by=0):
            starts = [r + by * (dim == moved) for dim in range(len(shape))]
            spans = [f"{s}:{s - 2 * r or ''}" if d in dims else ":" for d, s in enumerate(starts)]
            return f"[{', '.join(spans)}]"

        terms = [f"{padded}{window(dim, -r)} - 2 * {padded}{window(dim, 1)}" for dim in dims]
        value = " + ".join([f"{padded}{window()} ** 2", *terms])
        if kind == "interior":
            target = self.define(f"{x}.clone()")
            self.run(f"{target}{window()} = {value}")
            self.shrink(target)
        else:
            self.define(value)

    def write_view(self, x):
        (dim, n), (other, _), random = self.axis(x), self.axis(x), self.random
        views = [
            f"{x}.flip({dim})",
            f"{x}.transpose({dim}, {other})",
            f"{x}[{':, ' * dim}{random.randrange(min(n, 3))}::{random.randint(1, 3)}]",
            f"{x}.roll({random.randint(-n, n)}, {dim})",
            f"{x}.roll({random.randint(-9, 9)})",
            f"{x}.reshape({self.shape(x)[::-1]})",
            f"({x}.flatten() * 2).view({self.shape(x)})",
            f"{x}[{':, ' * dim}{[random.randrange(-n, n) for _ in range(min(n, 9))]}]",
            f"{x}.index_select({dim}, (torch.arange({n}, device={x}.device) + 2) % {n})",
        ]
        if math.prod(self.shape(x)) < 4000:
            views += [f"{x}.repeat_interleave(2, {dim})", f"torch.cat([{x}, -{x}], {dim})"]
        self.define(f"{random.choice(views)}{random.choice([' + 1', '.clone()'])}")

    def write_components(self, x):
        dim, rank = self.axis(x)[0], len(self.shape(x))
        where, count = self.random.choice([0, rank]), self.random.choice([2, 3, 5])
        parts = ", ".join(f"({x} * {k + 1}).roll({k - 1}, {dim})" for k in range(count))
        self.run(f"parts = torch.stack([{parts}], {where})")
        reduced = self.random.choice([f"sum({where})", f"cumsum({where}).amax({where})"])
        self.define(f"parts.{reduced} - parts.select({where}, 1)")
        if rank < 3 and self.random.random() < 0.3:
            self.define("parts")

    def write_broadcast(self, x):
        dim, n = self.axis(x)
        line = self.random.choice([f"narrow({dim}, {n // 2}, 1)", f"amax({dim}, True)", "min()"])
        self.define(f"{x} - 2 * {x}.{line}")

    def write_opaque(self, x):
        self.define(f"{x}.sort({self.axis(x)[0]})[0]")

    def write_boundary(self, x):
        x = self.random.choice([x, *self.inputs])
        for dim, n in enumerate(self.shape(x)):
            at = f"{x}[{':, ' * dim}"
            if n > 3 and self.random.random() < 0.7:
                low, high = self.random.choice(
                    [
                        (f"{at}0] = {at}1]", f"{at}-1] = {at}-2]"),
                        (f"{at}:1] = -{at}1:2]", f"{at}-1:] = 5"),
                        (f"{at}0] = {at}-2]", f"{at}-1] = {at}1]"),
                        (f"{at}{n // 2}] += dt", f"{at}[0, 2]] = 7"),
                    ]
                )
                self.run(low)
                self.run(high)

    def write_coarse_grid(self, x):
        coarse = self.define(f"{x}[{', '.join(['::2'] * len(self.shape(x)))}] * 3")
        fine = self.define(f"{x}.clone()")
        self.run(f"{fine}[{', '.join(['::2'] * len(self.shape(x)))}] += {coarse}.roll(1, -1)")
        self.shrink(fine)

    def write_region(self, x):
        x = self.random.choice([x, *self.inputs])
        spans = []
        for n in self.shape(x):
            start = self.random.randrange(min(n, 3))
            stop = max(start + 1, n - self.random.choice([0, 0, 1, 2, n // 2]))
            spans.append(range(start, stop, self.random.choice([1, 1, 1, 1, 2])))
        region = ", ".join(f"{span.start}:{span.stop}:{span.step}" for span in spans)
        value = self.fitted(tuple(map(len, spans)))
        self.run(f"{x}[{region}] {self.random.choice(['=', '+=', '-='])} {value} * 2")
        if self.random.random() < 0.3:
            self.run(
                f"{x}[{', '.join(str(self.random.randrange(n)) for n in self.shape(x))}] += dt"
            )
        self.shrink(x)

    def write_update(self, _):
        x = self.random.choice(list(self.inputs))
        self.run(f"{x} -= {self.fitted(self.shape(x))}.roll({self.random.randint(0, 1)}, -1) + 1")
        self.shrink(x)
