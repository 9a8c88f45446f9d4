"""`unpad` on tiny random models. The reference is the same model, padded, in float64."""

import copy
import io

import pytest
import torch
import transformers
from torch.testing import assert_close

from nopad import compat
from nopad.compat.transformers import unpad
from nopad.compat.transformers.families import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore")

PAD, WIDTH = 1, 8
SIZES = {
    "vocab_size": 30,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 24,
    "initializer_range": 0.5,
    "pad_token_id": PAD,
    "bos_token_id": 2,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 1, "head_dim": 4}
WINDOWED = GROUPED | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
OPTIONS = {
    "DistilBert": {"hidden_dim": 12},
    "Electra": {"embedding_size": 6},
    "GPT2": {"scale_attn_by_inverse_layer_idx": True},
    "Llama": GROUPED,
    "Mistral": GROUPED | {"sliding_window": 3},
    "ModernBert": {"local_attention": 4, "cls_token_id": 2, "sep_token_id": 2},
    "Qwen2": WINDOWED,
    "Qwen3": WINDOWED,
}
NAMES = [name.removesuffix("Model") for name in FAMILIES]
MASKS = {
    "right": ["1111111", "1110000", "1000000", "1111100"],
    "left": ["1111111", "0000111", "0000001", "0011111"],
    "both": ["0111110", "0011100", "1000000", "0000011"],
    "gaps": ["1011011", "1100001", "0000000", "0101010"],
}
HEADS = [
    "ForCausalLM",
    "ForMaskedLM",
    "ForMultipleChoice",
    "ForPreTraining",
    "ForQuestionAnswering",
    "ForSequenceClassification",
    "ForTokenClassification",
    "LMHeadModel",
]


def build(family, head="Model", **options):
    torch.manual_seed(0)
    options = SIZES | {"intermediate_size": 12} | OPTIONS.get(family, {}) | options
    config = getattr(transformers, f"{family}Config")(**options)
    return getattr(transformers, family + head)(config).double().eval()


def twins(*args, **options):
    padded = build(*args, **options)
    return unpad(copy.deepcopy(padded)), padded


def batch(side="right"):
    mask = torch.tensor([[int(digit) for digit in row] for row in MASKS[side]])
    ids = torch.randint(2, 30, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids.masked_fill(mask == 0, PAD), "attention_mask": mask}


def labelled(side="right", head="ForTokenClassification"):
    inputs = batch(side)
    labels, answers = inputs["input_ids"] % 2, torch.tensor([0, 1, 1, 0])
    if head == "ForMultipleChoice":
        return {name: x.view(2, 2, -1) for name, x in inputs.items()} | {"labels": answers[:2]}
    if head == "ForQuestionAnswering":
        return inputs | {"start_positions": answers, "end_positions": answers}
    if head == "ForSequenceClassification":
        return inputs | {"labels": answers}
    return inputs | {"labels": labels.masked_fill(inputs["attention_mask"] == 0, -100)}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: it.grad for name, it in model.named_parameters() if it.grad is not None}


def assert_same_training(models, inputs):
    losses = [model(**inputs).loss for model in models]
    assert_close(*losses)
    # Some losses, norms and rotations are in float32, whatever the model's dtype.
    assert_close(*map(gradients, models, losses), rtol=1e-5, atol=1e-5)


def rows_seen(model, inputs):
    """The number of rows that the first norm gets."""
    norm = next(it for it in model.modules() if type(it).__name__.endswith("Norm"))
    counts = []
    with norm.register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[:2].numel())):
        model(**inputs)
    return counts[0]


@pytest.mark.parametrize("side", MASKS)
@pytest.mark.parametrize("family", NAMES)
def test_states_and_gradients_are_those_of_the_padded_model(family, side):
    models, inputs = twins(family), batch(side)
    is_token = inputs["attention_mask"] == 1
    ours, theirs = (model(**inputs, output_hidden_states=True) for model in models)
    assert_close(*([it[is_token] for it in out.hidden_states] for out in (ours, theirs)))
    assert_close(ours.get("pooler_output"), theirs.get("pooler_output"))
    losses = [out.last_hidden_state[is_token].sin().sum() for out in (ours, theirs)]
    assert_close(*map(gradients, models, losses), rtol=1e-5, atol=1e-5)
    if side != "gaps":
        kept = is_token.clone()
        kept[:, 0] |= "pooler_output" in ours
        assert rows_seen(models[0], inputs) == kept.sum()
        assert not ours.last_hidden_state[~kept].any()


@pytest.mark.parametrize(
    ("family", "head"),
    [(family, head) for family in NAMES for head in HEADS if hasattr(transformers, family + head)],
)
def test_heads_give_the_same_loss(family, head):
    models = twins(family, head, **{"is_decoder": True} if "LM" in head != "ForMaskedLM" else {})
    for side in "right", "left":
        inputs = labelled(side, head)
        if family + head == "BertForPreTraining":
            inputs["next_sentence_label"] = torch.tensor([0, 1, 1, 0])
        assert_same_training(models, inputs)


@pytest.mark.parametrize("side", MASKS)
@pytest.mark.parametrize(("family", "head"), [("GPT2", "LMHeadModel"), ("Bert", "ForMaskedLM")])
def test_padding_that_has_a_label_is_kept(family, head, side):
    inputs = labelled(side)
    inputs["labels"][:, 5] = 0
    assert_same_training(twins(family, head), inputs)


def test_a_causal_classifier_that_misses_the_last_token_reads_the_same_padding():
    models, inputs = twins("GPT2", "ForSequenceClassification"), batch()
    inputs["labels"] = torch.tensor([0, 1, 1, 0])
    assert_same_training(models, inputs | {"input_ids": inputs["input_ids"].clamp(min=2)})
    embedded = {"input_ids": None, "inputs_embeds": torch.randn(4, 7, WIDTH).double()}
    assert_same_training(models, inputs | embedded)


def test_a_left_padded_language_model_keeps_one_row_of_padding():
    model = unpad(build("GPT2", "LMHeadModel"))
    assert rows_seen(model, labelled("left")) == 16 + 3  # the row that predicts the first token


@pytest.mark.parametrize("family", ["Bert", "Roberta", "GPT2"])
def test_other_arguments_follow_their_tokens(family):
    models, (ids, mask) = twins(family), batch("both").values()
    embedded = {"inputs_embeds": torch.randn(4, 7, WIDTH).double(), "token_type_ids": ids % 2}
    placed = {"input_ids": ids, "position_ids": torch.arange(7).flip(0)[None]}
    for inputs in embedded, placed:
        ours, theirs = (it(**inputs, attention_mask=mask == 1, return_dict=False) for it in models)
        assert type(ours) is tuple
        assert_close(ours[0][mask == 1], theirs[0][mask == 1])


DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}


@pytest.mark.parametrize(
    ("family", "options", "is_packed"),
    [
        ("Llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 4}, False),
        ("Llama", {"is_causal": False}, True),
        ("Mistral", {"is_causal": False}, False),
        ("Bert", {"is_causal": True}, False),
        ("Bert", {"chunk_size_feed_forward": 7}, False),
    ],
)
def test_options_that_follow_the_padded_layout(family, options, is_packed):
    models, inputs = twins(family, **options), {name: x[1:] for name, x in batch().items()}
    assert_close(*(model(**inputs)[0][inputs["attention_mask"] == 1] for model in models))
    assert rows_seen(models[0], inputs) == (9 if is_packed else 21)


@pytest.mark.parametrize("summary", ["last", "mean"])
def test_a_summary_that_ignores_the_mask_reads_the_same_padding(summary):
    models = twins("Electra", "ForMultipleChoice", summary_type=summary)
    assert_same_training(models, labelled(head="ForMultipleChoice"))
    models = twins("GPT2", "DoubleHeadsModel", summary_type=summary)
    assert_close(*(model(**batch()).mc_logits for model in models))


@pytest.mark.parametrize("family", ["Roberta", "Llama"])
def test_neftune_adds_the_same_noise(family):
    from transformers.integrations.neftune import activate_neftune

    inputs, found = batch(), []
    for model in twins(family):
        activate_neftune(model, 5.0)
        model.get_input_embeddings().train()
        torch.manual_seed(0)
        found.append(model(**inputs)[0][inputs["attention_mask"] == 1])
    assert_close(*found)


def test_arguments_may_go_by_position():
    model, inputs = unpad(build("Bert")), batch()
    assert_close(model(*inputs.values())[0], model(**inputs)[0])


@pytest.mark.parametrize("mask", [None, torch.ones(4, 7)])
def test_a_batch_with_no_padding_runs_as_it_did(mask):
    ids = batch()["input_ids"]
    assert torch.equal(*(model(ids, attention_mask=mask)[0] for model in twins("GPT2")))


def test_a_model_with_the_same_config_is_still_right():
    model = build("Bert")
    other, inputs = type(model)(model.config).eval(), batch()
    expected = other(**inputs)[0]
    unpad(model)
    assert torch.equal(other(**inputs)[0], expected)


def test_attention_has_its_dropout():
    model = unpad(build("Bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.5)).train()
    assert not torch.equal(model(**batch())[0], model(**batch())[0])


@pytest.mark.parametrize("family", ["Bert", "Llama"])
def test_autocast(family):
    models = [model.float() for model in twins(family, "ForTokenClassification")]
    with torch.autocast("cpu"):
        losses = [model(**labelled()).loss for model in models]
    assert_close(*losses, rtol=0.02, atol=0)
    assert gradients(models[0], losses[0]).keys() == gradients(models[1], losses[1]).keys()


def test_compile():
    model, padded = twins("Bert", "ForTokenClassification", num_hidden_layers=1)
    torch.compiler.reset()
    model.compile(backend="eager")
    for side in "right", "left":
        assert_same_training([model, padded], labelled(side))


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("family", ["Bert", "GPT2"])
def test_checkpointing_repeats_the_dropout(family, is_reentrant):
    model, found = unpad(build(family, "ForTokenClassification")).train(), []
    for _ in range(2):
        torch.manual_seed(0)
        found.append(gradients(model, model(**labelled()).loss))
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_close(*found)


@pytest.mark.parametrize("unpads_first", [False, True])
@pytest.mark.parametrize("method", ["LoraConfig", "PromptTuningConfig"])
def test_peft(method, unpads_first):
    peft = pytest.importorskip("peft")
    options = {"init_lora_weights": False} if method == "LoraConfig" else {"num_virtual_tokens": 2}

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, getattr(peft, method)(task_type="CAUSAL_LM", **options))

    model, padded = build("Llama", "ForCausalLM"), adapted(build("Llama", "ForCausalLM"))
    model = adapted(unpad(model)) if unpads_first else unpad(adapted(model))
    for side in "right", "left":
        assert_same_training([model, padded], labelled(side))
    assert rows_seen(model, labelled()) == 16 + 4 * options.get("num_virtual_tokens", 0)


def test_trainer_learns_the_same_weights(tmp_path):
    models = twins("ModernBert", "ForTokenClassification")  # it has no dropout
    inputs = labelled()
    samples = [{"unused": 0} | {name: x[at] for name, x in inputs.items()} for at in range(4)]
    options = {"per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.1}
    for model in models:
        settings = transformers.TrainingArguments(tmp_path, use_cpu=True, **options)
        trainer = transformers.Trainer(model, settings, train_dataset=samples)
        trainer.train()
    assert_close(*(model.state_dict() for model in models))
    assert not torch.equal(model.classifier.bias, torch.zeros(2))


def test_save_pretrained_writes_the_same_files(tmp_path):
    for name, model in zip("ab", twins("Bert", "ForMaskedLM"), strict=True):
        model.save_pretrained(tmp_path / name)
    ours, theirs = ({it.name: it.read_bytes() for it in (tmp_path / x).iterdir()} for x in "ab")
    assert ours == theirs


def test_copies_stay_unpadded_and_apart():
    model, file = unpad(unpad(build("GPT2", "LMHeadModel"))), io.BytesIO()
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = model(**labelled("left")).loss
    torch.nn.init.zeros_(model.lm_head.weight)
    assert b"nopad.compat.transformers.models" not in file.getvalue()
    for twin in copies:
        assert_close(twin(**labelled("left")).loss, expected)
        assert rows_seen(twin, batch()) == 16


def test_generation_needs_no_cache_or_the_padding_back():
    model, padded = twins("GPT2", "LMHeadModel")
    inputs = batch("left") | {"max_new_tokens": 3}
    expected = padded.generate(**inputs)
    assert torch.equal(model.generate(**inputs, use_cache=False), expected)
    with pytest.raises(ValueError, match=r"GPT2Model cannot run with a cache.*set_attn_impl"):
        model.generate(**inputs)
    model.set_attn_implementation("sdpa")
    assert torch.equal(model.generate(**inputs), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"past_key_values": transformers.DynamicCache()}, "a cache"),
        ({"use_cache": True}, "a cache"),
        ({"encoder_hidden_states": torch.ones(4, 2, WIDTH)}, "cross-attention"),
        ({"output_attentions": True}, "attention weights"),
        ({"attention_mask": torch.ones(4, 1, 7, 7)}, "attention_mask, but it is 4-D"),
        ({"attention_mask": torch.ones(4, 9)}, r"of shape \(4, 9\)"),
    ],
)
def test_a_call_that_cannot_be_kept_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        unpad(build("GPT2"))(**batch() | arguments)


def test_other_models_are_refused_and_nothing_changes():
    class Changed(transformers.BertModel):
        pass

    bert = build("Bert")
    for other in build("MPNet", "ForMaskedLM"), Changed(bert.config):
        with pytest.raises(ValueError, match=r"(MPNetModel|Changed) is not supported.*BertModel"):
            unpad(torch.nn.ModuleList([bert, other]))
    assert type(bert) is transformers.BertModel
    with pytest.raises(ValueError, match="Linear holds no model"):
        compat.transformers.unpad(torch.nn.Linear(1, 1))
    bert.forward = bert.forward
    with pytest.raises(ValueError, match="Call unpad before that"):
        unpad(bert)
