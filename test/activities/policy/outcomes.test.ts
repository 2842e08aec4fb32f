/** An endpoint's fault is never scored, the policy's own always is, and only what the model meant is run. */
import { describe, expect, test } from '@jest/globals';
import { randomUUID } from 'node:crypto';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { listDir } from '../../../system/files';
import { stall, startPolicy, SUBMIT, toolCall } from '../../support/policy';
import { eventually } from '../../support/processes';
import { Refusal } from './mocks/engine';
import { llamacpp } from './mocks/llamacpp';
import { sglang } from './mocks/sglang';
import { vllm } from './mocks/vllm';
import { calling, decode, encode, HELLO, useRig } from './rig';

const { deployment, trial } = useRig();

const NULL = { status: 'failed', reward: null, error: { kind: 'policy_server' } };
const solved = (stop_reason) => ({ status: 'scored', reward: 1, stop_reason });
const says = (content) => ({ message: { role: 'assistant', content } });
const bash = (command, id) => toolCall('bash', JSON.stringify({ command }), id);
const failing = (status, message) => ({ status, body: JSON.stringify({ error: { message } }) });
const text = (written) => ({ ids: encode(`${written}<|im_end|>`) });

const OVERFLOW = "This model's maximum context length is 100 tokens.";
const HALF = "cat >hello.txt <<'EOF'\nhel";
const QWEN = `<function=bash>\n<parameter=command>\n${HELLO}\n</parameter>\n</function>`;
const NO_RETRY = { policy: { retry_sec: 0 } };

async function chat(script, { policy: settings, ...request } = {}) {
  const policy = await startPolicy(script);
  const result = await deployment
    .run(randomUUID(), { policy: { ...policy.spec, ...settings }, ...request })
    .finally(policy.close);
  return { result, calls: policy.calls, messages: policy.calls.at(-1).body.messages };
}

describe.each([
  ['bash', SUBMIT, calling(SUBMIT)],
  ['tool', says('Done.'), text('Done.')],
])('the %s agent', (name, done, doneTokens) => {
  const agent = { name, ...(name === 'tool' && { max_parallel_calls: 2 }) };

  test.concurrent('takes no HTTP 200 for a reply that the server gave up on', async () => {
    const message = bash('mkdir hello.txt');
    const faults = [
      ...['error', 'insufficient_system_resource'].map((finish_reason) => ({ message, finish_reason })),
      { status: 200, body: JSON.stringify({ choices: [{ message, error: { code: 502 } }] }) },
    ];
    const recovers = await chat(({ turn }) => faults.shift() ?? [HELLO, done][turn], { agent });
    expect(recovers.result).toMatchObject({ ...solved('submitted'), turns: 2 });
    const stays = await chat([HELLO, { ...says(''), finish_reason: 'aborted' }], { agent, ...NO_RETRY });
    expect(stays.result).toMatchObject(NULL);
    expect(stays.result.error.message).toContain('ended with "aborted"');
  });

  test.concurrent('runs the calls of a cut-off reply but for the last, and says why', async () => {
    const tool_calls = [bash(HELLO, 'whole'), bash(HALF, 'half')].flatMap((each) => each.tool_calls);
    const cut = { message: { role: 'assistant', tool_calls }, finish_reason: 'length' };
    const { result, messages } = await chat([cut, done], { agent });
    expect(result).toMatchObject(solved('submitted'));
    expect(messages.at(-1)).toMatchObject({
      tool_call_id: 'half',
      content: expect.stringContaining('cut off'),
    });
  });

  test.concurrent('does not run the last call of a cut-off generation, though it is closed', async () => {
    const { ids } = calling(`${HALF}${' and more'.repeat(10)}`);
    const policy = { sampling: { max_tokens: ids.length - 1 } };
    const { result, calls } = await trial(vllm, [calling(HELLO), { ids }, doneTokens], { agent, policy });
    expect(result).toMatchObject(solved('submitted'));
    expect(decode(calls[2].prompt)).toContain('cut off at the token limit');
  });

  test.concurrent('runs a Qwen3-Coder call that lacks its opening tag', async () => {
    const submits =
      name === 'bash' ? text(`<tool_call>${QWEN.replace(HELLO, SUBMIT)}</tool_call>`) : doneTokens;
    const script = [text(`${QWEN}\n</tool_call>`), submits];
    const { result } = await trial(sglang, script, { agent, policy: { tool_format: 'qwen3_coder' } });
    expect(result).toMatchObject({ ...solved('submitted'), turns: 2 });
  });

  test.concurrent('corrects a call that no parser took', async () => {
    const { result, messages } = await chat([says(QWEN), HELLO, done], { agent });
    expect(result).toMatchObject(solved('submitted'));
    expect(messages[3]).toEqual({ role: 'user', content: expect.stringContaining('nothing ran') });
    const bare = text('{"name": "bash", "arguments": {"command": "ls"}}\n</tool_call>');
    const tokens = await trial(sglang, [bare, calling(HELLO), doneTokens], { agent });
    expect(tokens.result).toMatchObject(solved('submitted'));
  });

  /** A server that answers `refusal(call)` after a malformed call, unless that is undefined. */
  const afterMalformed = (args, refusal) =>
    chat(
      ({ turn, body }) =>
        [HELLO, { message: toolCall('bash', args) }][turn] ??
        refusal(body.messages.at(-2).tool_calls[0].function.arguments) ??
        done,
      { agent, ...NO_RETRY },
    );

  test.concurrent('is scored when the endpoint refuses its malformed call, in any words', async () => {
    const args = `{"command": "${OVERFLOW}`;
    const { result } = await afterMalformed(args, (sent) =>
      sent.endsWith('}') ? undefined : failing(500, `Cannot render ${sent}`),
    );
    expect(result).toMatchObject({ ...solved('format_errors'), turns: 2 });
    expect(result.evidence).toContain('refuses the malformed call');
  });

  test.concurrent.each([
    [500, 'CUDA error: invalid argument'],
    [400, 'Expecting value: line 1 column 1 (char 0)'],
  ])('is not scored when HTTP %d "%s" merely follows a malformed call', async (status, message) => {
    expect((await afterMalformed('{', () => failing(status, message))).result).toMatchObject(NULL);
  });
});

test.concurrent('a block in a cut-off text reply is not run, though a fence closes it', async () => {
  const block = (command) => says(`\`\`\`bash\n${command}\n\`\`\``);
  const script = [block(HELLO), { ...block(HALF), finish_reason: 'length' }, block(SUBMIT)];
  const { result, messages } = await chat(script, { agent: { actions: 'text' } });
  expect(result).toMatchObject(solved('submitted'));
  expect(messages.at(-1)).toEqual({ role: 'user', content: expect.stringContaining('cut off') });
});

describe('an overflow', () => {
  const engineFailing = (first, refusal) => (call, index) => {
    if (index === 0) return calling(first);
    throw new Refusal(refusal(call), {}, 500);
  };

  test.concurrent.each([500, 200])('with HTTP %d is scored at once', async (status) => {
    const { result, calls } = await chat([HELLO, failing(status, OVERFLOW)]);
    expect(result).toMatchObject({ ...solved('context_overflow'), retries: [] });
    expect(calls).toHaveLength(2);
  });

  const TOO_LONG = 'prompt is too long: 213462 tokens > 200000 maximum';
  const anthropic = { type: 'error', error: { type: 'invalid_request_error', message: TOO_LONG } };
  const COUNT = 'The input token count (1200293) exceeds the maximum number of tokens allowed (1048576).';
  const gemini = [{ error: { code: 400, message: COUNT, status: 'INVALID_ARGUMENT' } }];
  const relayed = (metadata) => ({ error: { code: 400, message: 'Provider returned error', metadata } });
  const busy = { code: 429, message: 'This model is temporarily rate-limited upstream.' };
  const ended = (choice) => ({ choices: [{ ...says(''), ...choice }] });

  test.concurrent.each([
    ['Anthropic', 400, anthropic],
    ['Anthropic', 200, anthropic],
    ['Anthropic', 413, { error: { type: 'request_too_large', message: 'Request exceeds the maximum size' } }],
    ['Gemini', 400, gemini],
    ['Gemini', 200, gemini],
    ['Bedrock', 400, { message: 'Input is too long for requested model.' }],
    ['Bedrock', 200, ended({ finish_reason: 'model_context_window_exceeded' })],
    ['OpenRouter', 400, relayed({ raw: JSON.stringify(anthropic), previous_errors: [busy] })],
    ['OpenRouter', 200, relayed({ error_type: 'context_length_exceeded' })],
    ['OpenRouter', 200, ended({ finish_reason: 'error', ...relayed({ raw: JSON.stringify(gemini) }) })],
  ])('as %s reports it with HTTP %d is scored (%#)', async (_, status, body) => {
    const { result } = await chat([HELLO, { status, body: JSON.stringify(body) }]);
    expect(result).toMatchObject({ ...solved('context_overflow'), retries: [] });
  });

  test.concurrent("is not read into OpenRouter's limit on what the account can pay for", async () => {
    const { result } = await chat([HELLO, failing(402, 'Prompt tokens limit exceeded: 82634 > 38936')]);
    expect(result).toMatchObject(NULL);
  });

  test.concurrent("with an engine's HTTP 500 is scored, though the policy wrote the same words", async () => {
    const { result } = await trial(
      vllm,
      engineFailing(`${HELLO} # ${OVERFLOW} Out of memory.`, ({ prompt }) => `${OVERFLOW} ${decode(prompt)}`),
    );
    expect(result).toMatchObject({ ...solved('context_overflow'), retries: [] });
  });

  test.concurrent("is not read into an engine's fault that quotes the policy", async () => {
    const script = engineFailing(`${HELLO} # ${OVERFLOW}`, ({ prompt }) => `Crashed on ${decode(prompt)}`);
    expect((await trial(vllm, script, NO_RETRY)).result).toMatchObject(NULL);
  });

  test.concurrent('is not read into a rate limit', async () => {
    const limited = failing(429, 'Rate limit reached for prompts near the maximum context length');
    expect((await chat([HELLO, limited], NO_RETRY)).result).toMatchObject(NULL);
  });
});

test.concurrent.each([sglang, vllm, llamacpp])(
  'a generation of $api without logprobs is none',
  async (engine) => {
    const blank = { ...calling(HELLO), gaps: [...calling(HELLO).ids.keys()] };
    const policy = { retry_sec: 0, sampling: { max_tokens: blank.ids.length - 1 } };
    const { result, commands } = await trial(engine, [calling('ls'), blank], { policy });
    expect([result, commands]).toMatchObject([NULL, ['ls']]);
  },
);

test.concurrent("an endpoint that answers nothing when the agent's time ends is at fault", async () => {
  const policy = await startPolicy(({ turn }) => (turn === 0 ? HELLO : (policy.freeze(), stall())));
  const request = { policy: policy.spec, limits: { agent_timeout_sec: 8 } };
  const result = await deployment.run(randomUUID(), request).finally(policy.close);
  expect(result).toMatchObject({ ...NULL, turns: 1 });
  expect(result.error.message).toContain('answers nothing else either');
});

test('a new worker knows that the endpoint has replied, and replays a cut-off call that a release ran', async () => {
  const id = randomUUID();
  const policy = await startPolicy(({ turn }) => (turn === 0 ? HELLO : stall()));
  await deployment.submit(id, { policy: policy.spec, limits: { agent_timeout_sec: 8 } });
  await eventually('the second call', () => policy.calls[1]);
  await deployment.worker.stop('SIGKILL');
  const slots = join(deployment.dataDir, 'slots');
  const journal = join(
    slots,
    listDir(slots).find((name) => name.startsWith(id)),
    'journal.1',
  );
  writeFileSync(
    journal,
    readFileSync(journal, 'utf8').replace('"finish_reason":"stop"', '"finish_reason":"length"'),
  );
  await deployment.startWorker();

  const result = await deployment.result(id).finally(policy.close);
  expect(result).toMatchObject({ ...solved('agent_timeout'), evidence: expect.stringContaining('was up') });
});

test('a model that refuses max_tokens gets max_completion_tokens from then on', async () => {
  const refusal = {
    status: 400,
    body: JSON.stringify({ error: { param: 'max_tokens', code: 'unsupported_parameter' } }),
  };
  const script = ({ body, turn }) => ('max_tokens' in body ? refusal : [HELLO, SUBMIT][turn]);
  const { result, calls } = await chat(script, { policy: { sampling: { max_tokens: 99 } } });
  expect(result).toMatchObject({ ...solved('submitted'), retries: [] });
  expect(calls.map(({ body }) => body.max_completion_tokens)).toEqual([undefined, 99, 99]);
});
