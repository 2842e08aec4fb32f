import { describe, expect, test } from '@jest/globals';
import { SUBMIT } from '../../support/policy';
import { expectExact } from './exact';
import { logprobAt, Refusal, routingRows, type Dialect, type EngineOptions } from './mocks/engine';
import { llamacpp } from './mocks/llamacpp';
import { sglang } from './mocks/sglang';
import { vllm } from './mocks/vllm';
import { calling, callText, decode, encode, HELLO, repliesOf, sequenceOf, useRig } from './rig';

const { deployment, trial, routedExperts } = useRig();
const experts = { layers: 2, top_k: 4 };
const bytesOf = (text: string) => [...Buffer.from(text)];
const rambling = { ids: bytesOf('x'.repeat(5000)) };

/** Each row is from the first call that fed its token to the model. */
async function expectRouting({ tokens, calls }, versions: number[], options: EngineOptions) {
  const { layers, top_k } = options.experts;
  const { shape, values } = await routedExperts(tokens);
  expect(shape).toEqual([sequenceOf(tokens).length - 1, layers, top_k]);
  expect(tokens.routed_experts.shape).toEqual(shape);
  let from = 0;
  const wrong = versions.filter((version, index) => {
    const to = calls[index].prompt.length + calls[index].sampled.length - 1;
    const found = values.slice(from * layers * top_k, to * layers * top_k);
    const expected = routingRows(from, to, version, options);
    from = to;
    return !Buffer.from(found.buffer).equals(Buffer.from(expected.buffer));
  });
  expect({ wrong, rows: from }).toEqual({ wrong: [], rows: shape[0] });
}

describe.each([sglang, vllm, llamacpp])('with $api', (engine) => {
  test.concurrent(
    'ids that would re-encode differently are kept, and each prompt extends the last',
    async () => {
      const spelt = { ids: [...bytesOf('the echo, then ls'), ...calling(HELLO).ids] };
      expect(encode(decode(spelt.ids))).not.toEqual(spelt.ids);
      const sampling = { top_k: 0, seed: 7, max_tokens: 500 };
      const run = await trial(engine, [spelt, calling('cat hello.txt')], { policy: { sampling } });

      expect(run.result).toMatchObject({ status: 'scored', stop_reason: 'submitted', reward: 1, turns: 3 });
      expect(run.refusals).toEqual([]);
      expectExact(run);
      expect(repliesOf(run.tokens)).toEqual([spelt.ids, calling('cat hello.txt').ids, calling(SUBMIT).ids]);
      expect(
        decode(run.tokens.response_ids.slice(run.tokens.turn_spans[1][1], run.tokens.turn_spans[2][0])),
      ).toBe(
        '\n<|im_start|>user\n<tool_response>\nExit code: 0\nhello\n\n</tool_response><|im_end|>\n<|im_start|>assistant\n',
      );
      expect(run.tokens).toMatchObject({ routed_experts: null, credit: null });
      for (const { headers, maxTokens } of run.calls) {
        expect(headers).toMatchObject({ 'x-smg-routing-key': run.id, 'x-session-id': run.id });
        expect(maxTokens).toBe(500);
      }
    },
  );

  test.concurrent.each([
    ['the engine tells', false, 0],
    ['is learnt from a refusal', true, 1],
  ])('a reply may fill the context, whose length %s', async (_, isMute, refusals) => {
    const run = await trial(engine, [calling(HELLO), rambling], { engine: { contextLength: 2000, isMute } });

    expect(run.result).toMatchObject({
      status: 'scored',
      stop_reason: 'context_overflow',
      reward: 1,
      turns: 2,
    });
    expect(run.refusals).toHaveLength(refusals);
    expect([1999, 2000]).toContain(sequenceOf(run.tokens).length);
    expectExact(run);
  });
});

describe.each([sglang, vllm])('routed experts from $api', (engine) => {
  const versions = [1, 1, 2];
  const script = (more = {}) =>
    [HELLO, 'ls', SUBMIT].map((command, turn) => calling(command, { version: versions[turn], ...more }));

  test.concurrent.each([
    ['sends only new rows', {}, {}, 'uint8'],
    ['ignores the offset, and has over 256 experts', { ignoresOffset: true, firstExpert: 300 }, {}, 'int16'],
    ['adds a row for the last token', {}, { surplusRows: 1 }, 'uint8'],
  ])('keep the rows of earlier weights when the server %s', async (_, quirks, more, dtype) => {
    const options = { experts, ...quirks };
    const run = await trial(engine, script(more), { engine: options });

    expect(run.tokens.routed_experts.dtype).toBe(dtype);
    await expectRouting(run, versions, options);
    const offsets = run.calls.map(
      ({ body }) => body.routed_experts_start_len ?? body.routed_experts_prompt_start,
    );
    const held = run.calls.map(({ prompt, sampled }) => prompt.length + sampled.length - 1);
    expect(offsets).toEqual([0, ...held.slice(0, -1)]);
  });

  test.concurrent.each([
    [-1, /rows of 2 × 4/],
    [2, /rows of 2 × 4/],
    [null, /sent no routed experts/],
  ])('fail the trial when their surplus is %s', async (surplusRows, message) => {
    const run = await trial(engine, [calling('ls'), calling(HELLO, { surplusRows })], {
      engine: { experts },
    });

    expect(run.result).toMatchObject({ status: 'failed', reward: null, error: { kind: 'policy_server' } });
    expect(run.result.error.message).toMatch(message);
    expect(run.commands).toEqual(['ls']);
  });
});

test.concurrent("SGLang's limit is its cache's, where that is the smaller", async () => {
  const { tokens, refusals } = await trial(sglang, [rambling], { engine: { cacheTokens: 2000 } });
  expect([sequenceOf(tokens).length, refusals]).toEqual([1999, []]);
});

describe('a LoRA that policy.model names', () => {
  const engine = { adapters: ['tuned', 'other'], contextLength: 4000 };

  test.concurrent.each([
    [{ model: 'tuned' }, engine, 'tuned'],
    [{ model: 'scripted:tuned' }, engine, 'tuned'],
    [{ model: 'tuned', context_length: 3000 }, engine, 'tuned'],
    [{ model: 'tuned', sampling: { lora_path: 'other' } }, engine, 'other'],
    [{ model: 'a label', sampling: { lora_path: null } }, engine, null],
    [{ model: 'scripted' }, engine, undefined],
    [{ model: 'a:label' }, {}, undefined],
  ])('on SGLang, %j with %j samples from %s', async (policy, options, adapter) => {
    const { calls, refusals } = await trial(sglang, [calling(HELLO)], { policy, engine: options });
    expect([calls.map(({ body }) => body.lora_path), refusals]).toEqual([[adapter, adapter], []]);
  });

  test.concurrent.each([
    ['tunde', engine, 'never been loaded: tunde'],
    ['scripted:tuned', {}, 'LoRA is not enabled'],
  ])('and that SGLang lacks, %s, fails the trial unsampled', async (model, options, cause) => {
    const { result, calls } = await trial(sglang, [], { policy: { model }, engine: options });
    expect(result.error).toEqual({ kind: 'policy_server', message: expect.stringContaining(cause) });
    expect(calls).toEqual([]);
  });

  test.concurrent('is asked about again, if the engine was down at first', async () => {
    let outages = 3;
    const down = () => {
      if (outages-- > 0) throw new Refusal('Starting', {}, 503);
    };
    const starting: Dialect = {
      ...sglang,
      pages: (options) => (down(), sglang.pages(options)),
      read: (body, options) => (down(), sglang.read(body, options)),
    };
    const { calls, refusals } = await trial(starting, [], { policy: { model: 'scripted:tuned' }, engine });
    expect([calls[0].body.lora_path, refusals]).toEqual(['tuned', ['Starting']]);
  });

  test.concurrent("has its base model's context on vLLM", async () => {
    const { tokens, refusals } = await trial(vllm, [rambling], { policy: { model: 'tuned' }, engine });
    expect([sequenceOf(tokens).length, refusals]).toEqual([3999, []]);
  });
});

describe('a budget', () => {
  test.concurrent.each([
    [{ response_length: 300 }, (tokens) => tokens.response_ids.length],
    [{ max_seq_len: 1800 }, (tokens) => sequenceOf(tokens).length],
  ])('of %j cuts the reply and its routing exactly', async (limits, lengthOf) => {
    const run = await trial(sglang, [calling(HELLO), rambling], { limits, engine: { experts } });

    expect(run.result).toMatchObject({ status: 'scored', stop_reason: 'response_length', reward: 1 });
    expect(lengthOf(run.tokens)).toBe(Object.values(limits)[0]);
    expectExact(run);
    await expectRouting(run, [1, 1], { experts });
  });

  test.concurrent(
    'that an observation exhausts leaves the trajectory ending on a sampled token',
    async () => {
      const run = await trial(vllm, [calling('seq 500')], { limits: { response_length: 300 } });

      expect(run.result).toMatchObject({ stop_reason: 'response_length', turns: 1 });
      expect(run.tokens.response_ids).toEqual(calling('seq 500').ids);
    },
  );
});

test.concurrent('a minimum length counts what was sampled, and yields to the budget', async () => {
  const script = [{ ids: bytesOf('x'.repeat(30)), aborted: true }, calling(HELLO), rambling];
  const policy = { sampling: { min_tokens: 250 } };
  const { result, calls } = await trial(sglang, script, { policy, limits: { response_length: 300 } });

  expect(result).toMatchObject({ status: 'scored', stop_reason: 'response_length', reward: 1 });
  expect(calls).toMatchObject(
    [250, 220, calls[2].maxTokens].map((min_new_tokens) => ({
      body: { sampling_params: { min_new_tokens } },
    })),
  );
});

test.concurrent("an engine's crash after a malformed call is not the policy's format error", async () => {
  const script = (_, index: number) => {
    if (index === 0) return { ids: encode('<tool_call>\n{"name": "bash"\n</tool_call><|im_end|>') };
    throw new Refusal('CUDA error: invalid argument', {}, 500);
  };
  const { result } = await trial(sglang, script, { policy: { retry_sec: 0 } });

  expect(result).toMatchObject({ status: 'failed', reward: null, error: { kind: 'policy_server' } });
});

test.concurrent('the tokens that SGLang reserves for speculative decoding are left free', async () => {
  const run = await trial(sglang, [calling(HELLO)], { engine: { contextLength: 2000, reservedTokens: 4 } });

  expect(run.result).toMatchObject({ status: 'scored', stop_reason: 'submitted', reward: 1 });
});

test.concurrent(
  'a reply that vLLM cuts for repetition is kept, with a token masked that has no logprob',
  async () => {
    const ids = bytesOf('ababab');
    const { tokens } = await trial(vllm, [{ ids, repeated: true, gaps: [2] }]);

    expect(repliesOf(tokens)).toEqual([ids, calling(SUBMIT).ids]);
    expect(tokens.response_mask.slice(0, 7)).toEqual([1, 1, 0, 1, 1, 1, 0]);
  },
);

test.concurrent("a token that SGLang's abort left without a logprob is sampled again", async () => {
  const { ids } = calling(SUBMIT);
  const script = [{ ids: ids.slice(0, 10), aborted: true, gaps: [9] }, { ids: ids.slice(9) }];
  const run = await trial(sglang, script, { engine: { experts } });

  expect(run.tokens).toMatchObject({ response_ids: ids, response_mask: ids.map(() => 1) });
  const { shape, values } = await routedExperts(run.tokens);
  expect(values).toEqual(routingRows(0, shape[0], 1, { experts }));
});

test.concurrent("llama.cpp's missing logprobs are masked, and none lands on another token", async () => {
  // llama.cpp lists only the last byte of a character. Those of 人 are e4 ba ba.
  const ids = [...bytesOf('a龙人b'), ...calling(SUBMIT).ids];
  const { tokens } = await trial(llamacpp, [{ ids, gaps: [1, 2, 4, 5] }]);

  const mask = ids.map((_, at) => Number(![1, 2, 4, 5, 6].includes(at)));
  expect(tokens).toMatchObject({
    response_ids: ids,
    response_mask: mask,
    response_logprobs: mask.map((bit, at) => (bit ? logprobAt(tokens.prompt_ids.length + at) : 0)),
    turn_spans: [[0, ids.length]],
  });
});

test.concurrent("localized credit lies on exactly the sampled tokens of the block's turns", async () => {
  const script = ['ls', 'echo 1 >other.txt', HELLO, 'cat hello.txt'].map((command) => calling(command));
  const { result, tokens } = await trial(sglang, script, { credit: { utility: 'reward', lambda: 0.25 } });

  expect(result.credit.blocks).toMatchObject([{ start_step: 1, end_step: 2, delta: 1 }]);
  const { localized, broadcast, scale } = tokens.credit;
  const credited = tokens.response_ids.filter((_, at) => localized[at] !== 0);
  expect(decode(credited)).toBe(callText('echo 1 >other.txt') + callText(HELLO));
  expect(localized).toHaveLength(tokens.response_ids.length);
  expect([scale, broadcast]).toEqual([1, tokens.response_mask.map((bit) => 0.25 * bit)]);
  const sum = (values: number[]) => values.reduce((total, value) => total + value);
  expect(sum(localized)).toBeCloseTo(sum(broadcast));
  expect(result.credit.arrays).toEqual({ block_tokens: credited.length, scale: 1, capped: false });
});

test.concurrent('the result says when the cap on credit binds', async () => {
  const credit = { utility: 'reward', lambda: 1, cap: 0.5, control: false };
  const { result, tokens } = await trial(sglang, [calling(HELLO)], { credit });

  expect(result.credit.arrays).toMatchObject({ capped: true, scale: tokens.credit.scale });
  expect(Math.max(...tokens.credit.localized)).toBeCloseTo(0.5);
});

test.concurrent(
  '200 turns and 32K tokens of 48 × 8 experts arrive intact, and stay out of the history',
  async () => {
    const options = { experts: { layers: 48, top_k: 8 } };
    const versions = Array.from({ length: 200 }, (_, turn) => turn >> 4);
    const script = versions.map((version, turn) =>
      calling(turn < 199 ? `: ${'x'.repeat(63)}` : SUBMIT, { version }),
    );
    const run = await trial(sglang, script, { agent: { max_turns: 200 }, engine: options });

    expect(run.result).toMatchObject({ stop_reason: 'submitted', turns: 200 });
    expect(run.result.weight_versions).toEqual({ min: '0', max: '12' });
    expect(sequenceOf(run.tokens).length).toBeGreaterThan(32_768);
    expectExact(run);
    await expectRouting(run, versions, options);
    const { historySize } = await deployment.temporal.workflow.getHandle(run.id).describe();
    expect(historySize).toBeLessThan(50_000);
  },
);

test("vLLM is told to apply none of the model's own penalties", async () => {
  const { calls } = await trial(vllm, [], { policy: { sampling: { frequency_penalty: 0.5 } } });
  expect(calls[0].body).toMatchObject({ presence_penalty: 0, frequency_penalty: 0.5, repetition_penalty: 1 });
});
