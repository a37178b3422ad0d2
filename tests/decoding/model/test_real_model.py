import torch
from transformers import AutoModelForCausalLM

from decoding.job import Job
from decoding.model.load import load_checkpoint
from decoding.sampling import Sampling
from tests.models import GRANITE, generate, make_engine, run_jobs

QUESTIONS = ["Repeat three times: the tide turns at noon.", "Name a river in Peru."]


def test_greedy_output_in_fp32_equals_transformers():
    checkpoint = load_checkpoint(GRANITE, "float32", "cpu")
    prompts = [
        checkpoint.tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
            "input_ids"
        ]
        for text in QUESTIONS
    ]
    engine = make_engine(checkpoint.model, checkpoint.vocabulary, pool_bytes=2**26)

    results = run_jobs(engine, [Job(prompt, 24, Sampling(temperature=0)) for prompt in prompts])

    reference = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    assert [result.token_ids for result in results] == [generate(reference, prompt, 24) for prompt in prompts]
    assert results[1].num_cached_tokens > 0
