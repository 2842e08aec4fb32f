import { describe, expect, test } from '@jest/globals';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { sh } from '../../../activities/sandbox/shell';
import { NOTHING } from '../../support/deployment';
import { startPolicy, toolCall } from '../../support/policy';
import { eventually } from '../../support/processes';
import { skipping } from '../../support/skip';
import { expectExactSequences } from '../policy/exact';
import { llamacpp } from '../policy/mocks/llamacpp';
import { sglang } from '../policy/mocks/sglang';
import { vllm } from '../policy/mocks/vllm';
import { calling, decode, HELLO, useRig } from '../policy/rig';
import { callOf, logOf, LOOP, nodeProgram, returnedBy, saying, turnOf } from './support';

const { deployment, begin, trial } = useRig();
const SOLVE = [calling(HELLO), saying('Done.')];

const SDK_PYTHON = process.env.TRIALFLOW_TEST_SDK_PYTHON;
skipping(SDK_PYTHON ? undefined : 'TRIALFLOW_TEST_SDK_PYTHON is not set').test(
  "OpenAI's and Anthropic's own clients read all three APIs, streamed and not, keep-alives included",
  async () => {
    const replies = [
      `<think>\nHm.\n</think>\n\nOn it.\n${callOf('bash', { command: HELLO })}`,
      '<think>So.</think>Done é\u2028.',
    ];
    const run = (pace: string) =>
      trial(
        sglang,
        async (call) => {
          if (pace === 'slow' && turnOf(call) === 0) await sleep(4200);
          return saying(replies[turnOf(call)]);
        },
        {
          agent: {
            name: 'program',
            command: sh`${SDK_PYTHON} -W ignore ${join(__dirname, 'sdk_client.py')} ${pace}`,
          },
          policy: { context_length: 4000, sampling: { temperature: 0.9 } },
        },
      );
    for (const played of await Promise.all([run('quick'), run('slow')])) {
      const seen = Object.entries(returnedBy(played));
      expect(seen).toHaveLength(6);
      for (const [name, turns] of seen)
        expect(turns).toEqual([
          ['On it.', 'Hm.', saying(replies[0]).ids.length],
          ['Done é\u2028.', 'So.', saying(replies[1]).ids.length],
          expect.stringMatching(
            name.startsWith('messages')
              ? /prompt is too long: \d+ tokens > 4000 maximum/
              : /maximum context length is 4000.*context_length_exceeded/,
          ),
        ]);
      expect(played.sequences.map(({ turns }) => turns.length)).toEqual([2, 2, 2, 2, 2, 2]);
      expectExactSequences(played);
      for (const { body } of played.calls) expect(body.sampling_params).toMatchObject({ temperature: 0.9 });
      expect(played.result).toMatchObject({ reward: 1, stop_reason: 'context_overflow' });
    }
  },
);

test.each([sglang, vllm, llamacpp])('a program has exact tokens over $api', async (dialect) => {
  const played = await trial(dialect, SOLVE, { agent: nodeProgram(LOOP) });
  expect(played.result).toMatchObject({ reward: 1, stop_reason: 'submitted', turns: 2 });
  expect(played.tokens).toMatchObject({ kind: 'main', turns: [0, 1], other_sequences: 0 });
  expect(played.sequences).toEqual([played.tokens]);
  expectExactSequences(played);
  expect(await deployment.leftovers(played.id)).toEqual(NOTHING);
});

describe('over a chat endpoint', () => {
  async function play(id, script, main) {
    const policy = await startPolicy(script);
    const result = await deployment.run(id, {
      agent: nodeProgram(main),
      policy: { ...policy.spec, sampling: { top_p: 0.5 } },
    });
    policy.close();
    return { result, ...policy, ...(await deployment.trajectory(id)) };
  }

  test('it gets its replies back as they came, and none of the settings of the program', async () => {
    const first = {
      ...toolCall('bash', `{ "command" :  "${HELLO}" }`, 'same'),
      reasoning_content: 'Hm.',
      extra: 1,
    };
    const script = [
      { message: first },
      { message: toolCall('bash', '{"command":"true"}', 'same') },
      { message: { role: 'assistant', content: 'Done.' } },
    ];
    const played = await play('chat', script, async ({ ask, act, user, tools }) => {
      const messages = [user('Work.')];
      for (let turn = 0; turn < 3; turn++) {
        const reply = await ask(messages, { tools, top_p: 1, stop: ['e'], max_tokens: 1 });
        messages.push({ role: 'assistant', content: null, tool_calls: reply.tool_calls }, ...act(reply));
      }
      return { ids: messages.flatMap((message) => message.tool_call_id ?? []), env: process.env };
    });
    const { ids, env } = returnedBy(played);
    expect(new Set(ids).size).toBe(2);
    expect(env.TRIALFLOW_MODEL).toBe('scripted');
    expect(JSON.stringify(env)).not.toContain(new URL(played.url).host);
    const { messages, ...settings } = played.calls[2].body;
    expect(settings).toEqual({ model: 'scripted', top_p: 0.5, tools: [expect.anything()] });
    expect(messages.slice(1, 3)).toEqual([first, { role: 'tool', tool_call_id: 'same', content: '' }]);
    expect(played.result).toMatchObject({ reward: 1, program: { sequences: 1, rewritten_replies: 1 } });
  });

  test('a request that only its content makes it refuse voids nothing, and a refusal of all is no reward', async () => {
    const main = async ({ ask, post, user }) => {
      await ask([user('Work.')]);
      return post('/chat/completions', { messages: [user('odd')] });
    };
    const done = { message: { role: 'assistant', content: 'Done.' } };
    const own = await play(
      'own',
      ({ body }) => (body.messages[0].content === 'odd' ? { status: 400 } : done),
      main,
    );
    expect(own.result).toMatchObject({ status: 'scored', turns: 1 });
    expect(returnedBy(own).status).toBe(400);
    let calls = 0;
    const all = await play('all', () => (calls++ > 0 ? { status: 401 } : done), main);
    expect(all.result).toMatchObject({ reward: null, error: { kind: 'policy_server' } });
  });

  test.each([
    ['tools', 'tool choice requires --enable-auto-tool-choice'],
    ['length', "This model's maximum context length is 10 tokens."],
  ])('a title is no turn, so a first request that is refused for its %s is no reward', async (id, words) => {
    const script = ({ body }) =>
      body.tools ? { status: 400, body: words } : { message: { role: 'assistant', content: 'Work' } };
    const { result } = await play(
      id,
      script,
      async ({ ask, user, loop }) => (await ask([user('Name it.')], {}), loop()),
    );
    expect(result).toMatchObject({ reward: null, error: { kind: 'policy_server' } });
  });

  test('stray and missing answers reach it in a form that it takes', async () => {
    const { calls } = await play('stray', ['true', 'true', 'true'], async ({ ask, user }) => {
      const reply = await ask([user('Work.')]);
      await ask([user('Work.'), reply, user('Skipped.')]);
      await ask([
        user('Work.'),
        reply,
        { role: 'tool', content: 'one' },
        { role: 'tool', tool_call_id: 'x', content: 'two' },
      ]);
    });
    const answer = (content) => ({ role: 'tool', tool_call_id: 'call_0', content });
    expect(calls.slice(1).map(({ body }) => body.messages.slice(2))).toEqual([
      [answer('[This call was not answered.]'), { role: 'user', content: 'Skipped.' }],
      [answer('one'), { role: 'user', content: 'two' }],
    ]);
  });

  test('giving up in an outage is no reward, though another call was answered meanwhile', async () => {
    const script = ({ body }) => (body.messages[0].content === 'down' ? { status: 503 } : 'true');
    const { result } = await play('gave-up', script, async ({ ask, user, tools, sleep }) => {
      const failing = ask([user('down')], { tools }, { signal: AbortSignal.timeout(3000) });
      await Promise.all([failing, sleep(300).then(() => ask([user('up')]))]);
    });
    expect(result).toMatchObject({ reward: null, error: { message: expect.stringContaining('gave up') } });
  });
});

test('a conversation may go on by previous_response_id', async () => {
  const played = await trial(sglang, SOLVE, {
    agent: nodeProgram(async ({ post, sh: run }) => {
      const tools = [{ type: 'function', name: 'bash' }];
      const {
        id,
        output: [call],
      } = JSON.parse((await post('/responses', { input: 'Work.', tools })).text);
      const input = [
        {
          type: 'function_call_output',
          call_id: call.call_id,
          output: run(JSON.parse(call.arguments).command),
        },
      ];
      await post('/responses', { input, tools, previous_response_id: id });
    }),
  });
  expect(played.result).toMatchObject({
    reward: 1,
    turns: 2,
    program: { sequences: 1, rewritten_replies: 0 },
  });
  expectExactSequences(played);
});

test('bad requests get clear answers, and an image from a tool becomes a note', async () => {
  const played = await trial(sglang, SOLVE, {
    agent: nodeProgram(async ({ post, ask, user }) => {
      const image = [{ type: 'image_url', image_url: { url: 'data:,' } }];
      const chat = (body, options?) => post('/chat/completions', body, options);
      const reply = await ask([user('Work.')]);
      await ask([
        user('Work.'),
        reply,
        { role: 'tool', tool_call_id: reply.tool_calls[0].id, content: image },
      ]);
      return [
        await chat({ messages: [user(image)] }),
        await chat({ messages: [user('Hi')] }, { headers: { authorization: 'Bearer other' } }),
        await chat('{"messages'),
        await chat({ messages: [] }),
        await chat(
          `{"messages":[{"role":"user","content":"a"}],"tools":[{"function":{"name":"f","parameters":${'['.repeat(1e5)}${']'.repeat(1e5)}}}]}`,
        ),
        await chat({ messages: [user('x'.repeat(17 * 2 ** 20))] }),
        await post('/responses', { input: 'Hi', previous_response_id: 'resp_1' }),
        await post('/embeddings', {}),
      ];
    }),
  });
  const said = (status, words) => ({ status, text: expect.stringContaining(words) });
  expect(returnedBy(played)).toEqual([
    said(400, 'reads only text'),
    said(401, 'OPENAI_API_KEY'),
    said(400, 'not valid JSON'),
    said(400, 'no messages'),
    said(400, 'nested'),
    said(413, 'bytes'),
    said(400, 'names no response'),
    said(404, '/chat/completions'),
  ]);
  expect(decode(played.tokens.response_ids)).toContain('"image_url" was left out');
  expect(played.result).toMatchObject({
    status: 'scored',
    turns: 2,
    evidence: expect.stringContaining('does not serve /embeddings'),
  });
});

describe('a limit stops the program, and its work is verified', () => {
  const busy = (_, index) => calling(index === 1 ? HELLO : 'true');

  test('turns, with the last one run', async () => {
    const played = await trial(sglang, busy, { agent: nodeProgram(LOOP, { max_turns: 2 }) });
    expect(played.result).toMatchObject({
      reward: 1,
      stop_reason: 'max_turns',
      turns: 2,
      program: { returncode: null },
    });
  });

  test('turns, however many calls come at once', async () => {
    const main = ({ ask, user }) => Promise.all([...'abcdefgh'].map((name) => ask([user(name)])));
    const { result, calls } = await trial(sglang, busy, { agent: nodeProgram(main, { max_turns: 3 }) });
    expect([result.stop_reason, result.turns, calls.length]).toEqual(['max_turns', 3, 3]);
  });

  test('tokens', async () => {
    const played = await trial(sglang, busy, { agent: nodeProgram(LOOP), limits: { response_length: 420 } });
    expect(played.result).toMatchObject({ reward: 1, stop_reason: 'response_length' });
    expect(played.tokens.response_ids.length).toBeLessThanOrEqual(420);
  });

  test('time, which ends the running command and spares a daemon', async () => {
    deployment.addTask('daemon', {
      'tests/test.sh':
        '#!/bin/bash\nkill -0 "$(<daemon)" && ! grep -qs sleep "/proc/$(<running)/cmdline"\necho $((!$?)) >"$TRIALFLOW_LOGS_DIR/verifier/reward.txt"\n',
    });
    const script = [
      calling('setsid sleep 600 >/dev/null 2>&1 & echo $! >daemon'),
      calling('echo $$ >running; exec setsid sleep 600'),
    ];
    const played = await trial(sglang, script, {
      task: 'daemon',
      agent: nodeProgram(LOOP),
      limits: { agent_timeout_sec: 5 },
    });
    expect(played.result).toMatchObject({ reward: 1, stop_reason: 'agent_timeout' });
  });
});

describe('blame', () => {
  test.each([
    ['no-such-agent --go', /exited with 127 before the model had a turn.*command not found/],
    ['echo starting; sleep 600', /ran out of time before the model had a turn.*starting/],
  ])('a program that never reaches the model gives no reward: %s', async (command, message) => {
    const { result } = await trial(sglang, [], {
      agent: { name: 'program', command },
      limits: { agent_timeout_sec: 2 },
    });
    expect(result).toMatchObject({
      reward: null,
      error: { kind: 'task', message: expect.stringMatching(message) },
    });
  });

  test('one that needs no model, and says so by its exit code, is verified', async () => {
    const { result } = await trial(sglang, [], { agent: { name: 'program', command: HELLO } });
    expect(result).toMatchObject({ reward: 1, stop_reason: 'submitted', turns: 0 });
  });

  test('one that crashes on what the policy did is scored', async () => {
    const played = await trial(sglang, [calling(`${HELLO}; exit 3`)], { agent: nodeProgram(LOOP) });
    expect(played.result).toMatchObject({
      reward: 1,
      stop_reason: 'submitted',
      evidence: expect.stringContaining('exited with 1'),
    });
    expect(logOf(played)).toContain('Command failed');
  });
});

describe('under a pause', () => {
  async function paused(name, main, limits = {}) {
    const labels = { paused: name };
    const pause = () => deployment.http('POST', '/v1/pause', { labels });
    const script = async (_, index) => (index === 0 && (await pause()), SOLVE[index]);
    const begun = await begin(sglang, script, { agent: nodeProgram(main), labels, limits });
    await eventually('the first call', () => begun.calls.length > 0);
    return { ...begun, resume: () => deployment.http('POST', '/v1/resume', { labels }) };
  }

  test.concurrent('the clock stands still, and a retry takes over the call that it left', async () => {
    const held = await paused(
      'retry',
      async ({ ask, act, user, tools }) => {
        const reply = await ask([user('Work.')]);
        const messages = [user('Work.'), reply, ...act(reply)];
        for (let tries = 1; ; tries++)
          if (await ask(messages, { tools }, { signal: AbortSignal.timeout(1000) }).catch(() => null))
            return tries;
      },
      { agent_timeout_sec: 6 },
    );
    await sleep(7000);
    await held.resume();
    const played = await held.finish();
    expect(returnedBy(played)).toBeGreaterThan(2);
    expect([played.result.reward, played.result.stop_reason, played.calls.length]).toEqual([
      1,
      'submitted',
      2,
    ]);
  });

  test.concurrent('a program that gives up has no reward', async () => {
    const held = await paused('impatient', async ({ ask, act, user, tools }) => {
      const reply = await ask([user('Work.')]);
      await ask(
        [user('Work.'), reply, ...act(reply)],
        { tools },
        { signal: AbortSignal.timeout(3000) },
      ).catch(() => null);
    });
    expect((await held.finish()).result).toMatchObject({
      reward: null,
      error: { kind: 'policy_server', message: expect.stringContaining('gave up') },
    });
  });
});
