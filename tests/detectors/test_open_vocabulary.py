"""Small OWL-ViT, OWLv2 and Grounding DINO models, against their own processors."""

import string

import numpy as np
import pytest
import torch
from robust_det import check_adapter
from torch import nn

import zoo
from zoo import assert_same_detections

CLASSES = ["red", "green", "big_cat"]
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def owl(family):
    import transformers as hf

    torch.manual_seed(0)
    pieces = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {piece: n for n, piece in enumerate(["!", *pieces, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = hf.CLIPTokenizer(vocab=vocabulary, merges=[], pad_token="!", model_max_length=24)
    text = SMALL | {
        "vocab_size": len(vocabulary),
        "max_position_embeddings": 24,
        "bos_token_id": 53,
        "eos_token_id": 54,
    }
    sizes = {"text_config": text, "vision_config": SMALL | {"image_size": 96, "patch_size": 16}, "projection_dim": 16}
    model = getattr(hf, f"{family}ForObjectDetection")(getattr(hf, f"{family}Config")(**sizes))
    images = getattr(hf, f"{family}ImageProcessor")(size={"height": 96, "width": 96})
    return spread(model), getattr(hf, f"{family}Processor")(images, tokenizer)


def grounding_dino():
    import transformers as hf

    torch.manual_seed(0)
    words = [f"[{n}]" for n in range(1030)]
    words[100:104], words[0], words[1012], words[1029] = ["[UNK]", "[CLS]", "[SEP]", "[MASK]"], "[PAD]", ".", "?"
    tokenizer = hf.BertTokenizer(vocab={word: n for n, word in enumerate([*words, "red", "green", "big", "cat"])})
    backbone = hf.SwinConfig(embed_dim=8, depths=[1] * 3, num_heads=[1] * 3, out_features=["stage2", "stage3"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    sizes |= {"num_queries": 30, "num_feature_levels": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    text = hf.BertConfig(vocab_size=1034, **SMALL)
    config = hf.GroundingDinoConfig(backbone_config=backbone, text_config=text, max_text_len=16, **sizes)
    images = hf.GroundingDinoImageProcessor(size={"shortest_edge": 96, "longest_edge": 160})
    model = spread(hf.GroundingDinoForObjectDetection(config))
    model.model.decoder.layer_norm.weight.data *= 0.1  # or its scores would all be 1
    return model, hf.GroundingDinoProcessor(images, tokenizer)


def spread(model):
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, a=1.5)
    return zoo.with_biases(model).eval()


@pytest.mark.parametrize(("family", "size"), [("OwlViT", (96, 96)), ("Owlv2", (64, 96))])
def test_owl_detects_as_its_processor_does(family, size, make, tmp_path):
    (model, processor), image = owl(family), zoo.photo(1, *size)
    prompts = ["a photo of a red", "a photo of a green", "a photo of a big cat"]
    with torch.no_grad():
        outputs = model(**processor(text=[prompts], images=(image * 255).round().byte(), return_tensors="pt"))
    (theirs,) = processor.post_process_grounded_object_detection(outputs, threshold=0, target_sizes=[size])
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    detector = make(tmp_path, classes=CLASSES)
    assert_same_detections(detector.predict([image])[0], theirs)
    assert check_adapter(detector, [zoo.photo(1, 80, 80)]) == []


def test_owlv2_shrinks_as_its_processor_does(make):
    (model, processor), image = owl("Owlv2"), zoo.photo(1, 151, 233)
    ours = make((model, processor), classes=CLASSES).detector.adapter._inputs([image])["pixel_values"]
    theirs = processor(images=(image * 255).round().byte(), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0)


def test_grounding_dino_detects_as_its_processor_does(make):
    (model, processor), image = grounding_dino(), zoo.photo(1, 96, 128)
    inputs = processor(text="red . green . big cat .", images=(image * 255).round().byte(), return_tensors="pt")
    with torch.no_grad():
        outputs = model(**inputs)
    tokens = outputs.logits[0, :, [1, 3, 5, 6]]
    outputs.logits[0, :, [0, 2, 4, 7, 8]] = -torch.inf  # a full stop is no class
    (theirs,) = processor.post_process_grounded_object_detection(outputs, inputs["input_ids"], 0, 0, [(96, 128)])
    theirs["labels"] = tokens.argmax(1).clamp(max=2)
    detector = make((model, processor), classes=CLASSES)
    assert_same_detections(detector.predict([image])[0], theirs)
    assert np.abs(detector.loss_gradient([image.numpy()], [zoo.target()])[0]).sum() > 0
    assert len(detector.detector.features([image.to(detector.device)])[0]) == 2
    with pytest.raises(ValueError, match="the model reads 16"):
        make((model, processor), classes=CLASSES * 3)


def test_a_run_asks_for_the_datas_classes_and_encodes_them_once(make, run):
    (model, processor), calls = owl("OwlViT"), []
    model.owlvit.text_model.register_forward_hook(lambda *_: calls.append(1))
    detector = make((model, processor), prompt="the {}")
    results = run(["pgd", "apgd"], detector, label_map={"red": "crimson"})
    assert len(calls) == 1 and detector.classes is None
    assert set(results["clean_details"]["per_class"]) == {"crimson", "green"} and "'the {}'" in str(results)
    for attack in results["attacks"]:
        assert attack["gradients"] == 4 and not attack["failed"] and not attack["zero_gradients"]


def test_other_prompts_are_other_work(make, run, tmp_path):
    pair = owl("OwlViT")
    for _ in range(2):
        run("none", make(pair), out=tmp_path)
    with pytest.raises(ValueError, match="other work"):
        run("none", make(pair, prompt="the {}"), out=tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": "a photo"}, "must hold {} once"),
        ({"classes": ["x" * 30]}, "over the 24 tokens"),
        ({}, "needs classes"),
    ],
)
def test_what_cannot_be_asked_is_refused(options, cause, make):
    with pytest.raises(ValueError, match=cause):
        make(owl("OwlViT"), **options).predict([zoo.photo()])
