"""A transformers model that runs on a layout, in place of its own masks and cache."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.initialization import no_init_weights

from russet.errors import UserError, brief
from russet.models.cpu.cores import cores
from russet.models.cpu.linear import Linear, speed_up
from russet.models.devices import compute_dtype
from russet.models.fused import FusedLayers
from russet.models.layouts import Layout
from russet.models.output import chosen_logprobs
from russet.models.quantising import Grid
from russet.models.tensors import encoded, is_quantised, named_bits, pieces, plain_name
from russet.weights.planes import Bits, WeightFormat, is_adapter, values_of


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **extra: Any) -> tuple[Tensor, None]:
    layout: Layout = extra["layout"]
    return layout.attend(module.layer_idx, query[0], key[0], value[0], extra["scaling"])[None], None


transformers.AttentionInterface.register("russet", _attention)


class _ShortConvolution(nn.Module):
    """LFM2's gated convolution, with the same parameters under the same names."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.conv, self.in_proj, self.out_proj = original.conv, original.in_proj, original.out_proj
        self._layer: int = original.layer_idx

    def forward(self, hidden_states: Tensor, layout: Layout, **_: Any) -> Tensor:
        gate_in, gate_out, values = self.in_proj(hidden_states[0]).chunk(3, dim=-1)
        taps = self.conv.weight[:, 0].T
        mixed = (layout.window(self._layer, gate_in * values, len(taps)) * taps).sum(1)
        output: Tensor = self.out_proj(gate_out * (mixed if self.conv.bias is None else mixed + self.conv.bias))
        return output[None]


class _Root(nn.Module):
    """FSDP gathers the embeddings and the output layer on the way into this module, for all that `compute` does."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class Network:
    parameters: dict[str, Tensor]
    """A tied output layer is not listed apart from the embedding."""
    fixed: dict[str, Tensor]
    """Published, but never trained or sharded."""

    def __init__(self, model: Any, vocabulary: int, device: torch.device) -> None:
        for layer in model.model.layers:
            if hasattr(layer, "conv"):
                layer.conv = _ShortConvolution(layer.conv)
            layer.forward = functools.partial(self._through, layer.forward)
        # Dropout stays off in training too: the trainer must score the distribution that workers draw from.
        self._model = model.to(device).eval()
        self.linears = speed_up(model)
        self._root: Any = _Root(model)
        self._vocabulary, self._adapters = vocabulary, list[Any]()
        self._fused: FusedLayers | None = None
        self.device = device
        self.recomputing = False
        """Keep only each layer's input for the backward pass."""
        self._list_tensors()
        for tensor in self.fixed.values():
            tensor.copy_(tensor.bfloat16())

    @classmethod
    def pretrained(cls, folder: Path, vocabulary: int, device: torch.device, dtype: Any = torch.float32) -> Self:
        return cls(load_pretrained(folder, dtype, attn_implementation="russet"), vocabulary, device)

    @classmethod
    def empty(cls, folder: Path, vocabulary: int, device: torch.device, dtype: torch.dtype) -> Self:
        """The architecture in `folder`, with its weights still to be written."""
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with no_init_weights():
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="russet")
        if config.tie_word_embeddings:
            model.lm_head.weight = model.model.embed_tokens.weight
        return cls(model, vocabulary, device)

    def add_adapters(self, form: WeightFormat) -> None:
        """On every linear layer but the output's, which leaves out experts and routers. All else is frozen."""
        try:
            import peft
        except ImportError:
            raise UserError("LoRA needs peft. Install russet with its `torch` extra.") from None
        names = [name for name, each in self._model.model.layers.named_modules() if isinstance(each, nn.Linear)]
        config = peft.LoraConfig(r=form.lora_rank, lora_alpha=form.lora_alpha, target_modules=names)
        # Given only the layers, peft finds no model type, and so does not extend these targets to the experts.
        peft.inject_adapter_in_model(config, self._model.model.layers)
        self._adapters = [each for each in self._model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]
        self._list_tensors()
        for name, parameter in self.parameters.items():
            parameter.requires_grad_(is_adapter(name))

    def fuse(self) -> None:
        """Decode faster, where the architecture allows. The network can no longer be trained or moved."""
        if FusedLayers.suit(self._model) and not self._adapters:
            self._fused = FusedLayers(self._model)
            self.linears = [each for each in (*self._fused.linears, self._model.lm_head) if isinstance(each, Linear)]
            if self.device.type != "cpu":  # Or the separate matrices' memory would be kept from other processes.
                getattr(torch, self.device.type).empty_cache()

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        # peft's own switch also freezes the adapters, which FSDP does not expect.
        for layer in self._adapters:
            layer.set_scale("default", 0)
        try:
            yield
        finally:
            for layer in self._adapters:
                layer.set_scale("default", 1)

    def place(self, device: torch.device, ranks: int, frozen: bool = False) -> None:
        """Move to the trainer's device and precision. With several ranks, keep only this one's rows of each weight."""
        for parameter in self.parameters.values():
            parameter.data = parameter.data.to(device if ranks == 1 else None, compute_dtype(device), copy=False)
            parameter.requires_grad_(parameter.requires_grad and not frozen)
        if ranks == 1:
            self._model.to(device)
        else:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

            mesh, policy = init_device_mesh(device.type, (ranks,)), MixedPrecisionPolicy(reduce_dtype=torch.float32)
            self.parameters = {}  # So that each whole layer is freed once it is sharded.
            for module in (*self._model.model.layers, self._root):
                fully_shard(module, mesh=mesh, mp_policy=policy)
        self.device = device
        self._list_tensors()

    def split_tied_gradient(self) -> Tensor | None:
        """Give tied embeddings a parameter of their own on the same memory, with a sparse gradient, and return it.

        A pass looks up few rows, and would otherwise fill a whole table with zeros to add to the output layer's.
        """
        embeddings = self._model.model.embed_tokens
        if embeddings.weight is not self._model.lm_head.weight or not embeddings.weight.requires_grad:
            return None
        embeddings.weight, embeddings.sparse = (own := nn.Parameter(embeddings.weight.detach())), True
        return own

    def enter(self, compute: Callable[[], Tensor]) -> Tensor:
        """A sharded network computes only inside this."""
        result: Tensor = self._root(compute)
        if hasattr(self._root, "reshard") and not torch.is_grad_enabled():
            self._root.reshard()  # Or it would keep its gathered copy past the next update.
        return result

    def hidden(self, layout: Layout) -> Tensor:
        """-> [tokens, hidden]"""
        if self._fused:
            return self._fused.hidden(layout, self._take_cores)
        output = self._model.model(
            input_ids=layout.tokens[None], position_ids=layout.positions[None], use_cache=False, layout=layout
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Of the ids that have a token."""
        logits: Tensor = self._model.lm_head(hidden)[:, : self._vocabulary]
        return logits

    def log_softmax(self, hidden: Tensor, temperature: float) -> Tensor:
        """The next token's distribution, always in float32. [tokens, hidden] -> [tokens, vocabulary]"""
        return (self.logits(hidden).float() / temperature).log_softmax(-1)

    def logprobs(self, hidden: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """`log_softmax(hidden, temperature)[rows, targets]`, in little memory. No supported output layer has a bias."""
        weight = self._model.lm_head.weight
        # Even a slice of all its rows would have its gradient copied.
        known = weight[: self._vocabulary] if len(weight) > self._vocabulary else weight
        return chosen_logprobs(hidden, known, rows, targets, temperature)

    def views(self) -> Iterator[tuple[str, Tensor]]:
        """The weights, by their names in the plane."""
        for name, tensor in (self.parameters | self.fixed).items():
            yield from pieces(name, tensor.detach())

    def plane(self, form: WeightFormat | None = None) -> Iterator[tuple[str, Bits]]:
        """Each tensor as it would first be published."""
        for name, tensor in (self.parameters | self.fixed).items():
            grid = Grid.fit(tensor.detach()) if form and is_quantised(form, name, tensor.shape) else None
            yield from named_bits(name, encoded(tensor.detach(), grid))

    def load(self, tensors: Mapping[str, Bits]) -> None:
        for name, view in self.views():
            view.copy_(torch.from_numpy(values_of(tensors, name)))

    def _list_tensors(self) -> None:
        self.parameters = {plain_name(name): each for name, each in self._model.named_parameters()}
        self.fixed = {name: each for name, each in self._model.named_buffers() if name.endswith(".expert_bias")}

    def _take_cores(self) -> None:
        if self.device.type == "cpu":
            cores().take()

    def _through(self, layer: Callable[..., Tensor], *arguments: Any, **options: Any) -> Any:
        self._take_cores()
        if arguments[0].requires_grad and self.device.type == "cpu":
            arguments[0].register_hook(lambda _: self._take_cores())
        if self.recomputing and torch.is_grad_enabled():
            return checkpoint(layer, *arguments, use_reentrant=False, **options)
        return layer(*arguments, **options)


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a sharded tensor, or all of any other, to read or write in place."""
    plain: Any = tensor.detach()
    rows: Tensor = plain.to_local() if hasattr(plain, "to_local") else plain
    return rows


def load_pretrained(folder: Path, dtype: Any, **options: Any) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
        )
    except Exception as error:
        raise UserError(f"The weights in {folder} cannot be loaded: {brief(error)}. Fetch them again.") from error
    if report["missing_keys"]:
        raise UserError(f"The model in {folder} lacks {min(report['missing_keys'])}. Give a whole language model.")
    return model
