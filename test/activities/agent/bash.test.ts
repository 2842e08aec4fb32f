import { describe, expect, test } from '@jest/globals';
import { entriesOf } from '../../../core/trajectory';
import { stall, SUBMIT, toolCall } from '../../support/policy';
import { HELLO, useDeployment, verifier } from '../../support/trials';

const { trial, deployment } = useDeployment({ sandbox: 'local' });
const says = (content) => ({ message: { role: 'assistant', content } });
const bash = (command, id) => toolCall('bash', JSON.stringify({ command }), id);
const bashes = (...commands) => ({
  message: {
    role: 'assistant',
    tool_calls: commands.flatMap((command, n) => bash(command, `c${n}`).tool_calls),
  },
});

describe('the bash agent', () => {
  test.concurrent('only appends to its history, and sends each reply back as it came', async () => {
    const message = {
      ...toolCall('bash', `{ "command" :\n"${HELLO}; echo \\u00e9; exit 3" }`, 'first'),
      content: ' Let me see. \n',
      reasoning_content: '\nhmm\n',
    };
    const { result, calls, entries } = await trial([{ message }, 'true'], {
      policy: { sampling: { top_k: 5 } },
    });
    expect(result).toMatchObject({ status: 'scored', reward: 1, stop_reason: 'submitted', turns: 3 });
    expect(result.usage).toMatchObject({ commands: 3, prompt_tokens: 360, completion_tokens: 30 });
    const [first, second, third] = calls.map((call) => call.body.messages);
    expect(first[1]).toEqual({ role: 'user', content: 'Write "hello" to hello.txt.\n' });
    expect(second).toEqual([
      ...first,
      message,
      { role: 'tool', tool_call_id: 'first', content: 'Exit code: 3\né\n' },
    ]);
    expect(third.slice(0, -2)).toEqual(second);
    expect(calls[0].body).toMatchObject({
      model: 'scripted',
      top_k: 5,
      tools: [{ function: { name: 'bash' } }],
    });
    // Without credit there is only the baseline.
    expect(entriesOf(entries, 'snapshot').map((entry) => entry.turn)).toEqual([-1]);
  });

  test.concurrent('runs the calls of a reply in order, and none after the one that submits', async () => {
    const { result, messages } = await trial([
      bashes(HELLO, 'cat hello.txt'),
      bashes(SUBMIT, 'rm hello.txt'),
    ]);
    expect(result).toMatchObject({ reward: 1, turns: 2, usage: { commands: 3 } });
    expect(messages.slice(-2)).toEqual([
      { role: 'tool', tool_call_id: 'c0', content: 'Exit code: 0\n(no output)' },
      { role: 'tool', tool_call_id: 'c1', content: 'Exit code: 0\nhello\n' },
    ]);
  });

  test.concurrent('submits only when the marker is the first line of a command that exits 0', async () => {
    const { result } = await trial([
      `${SUBMIT}; false`,
      `echo; echo a; ${SUBMIT}`,
      `${SUBMIT}_X`,
      `${SUBMIT}; echo b`,
    ]);
    expect(result).toMatchObject({ stop_reason: 'submitted', turns: 4 });
  });

  test.concurrent('takes text actions, and corrects a reply with no block or with two', async () => {
    const block = (command, tag = 'bash') => `\`\`\`${tag}\n${command}\n\`\`\``;
    const replies = [
      'Done!',
      `${block('touch a')}\n${block('touch b')}`,
      block(`ls; ${HELLO}`),
      block(SUBMIT, 'mswea_bash_command'),
    ];
    const { result, calls, messages } = await trial(replies.map(says), { agent: { actions: 'text' } });
    expect(result).toMatchObject({ reward: 1, stop_reason: 'submitted', turns: 4 });
    expect(calls[0].body).not.toHaveProperty('tools');
    expect(
      messages
        .slice(2)
        .filter(({ role }) => role === 'user')
        .map(({ content }) => content),
    ).toEqual([
      expect.stringContaining('0 command blocks'),
      expect.stringContaining('2 command blocks'),
      'Exit code: 0\n(no output)',
    ]);
  });

  test.concurrent(
    'corrects malformed calls, keeps them in the history, and `show` prints the corrections',
    async () => {
      const bad = [toolCall('bash', '{"command": "ls'), toolCall('bash', 'null'), toolCall('python', '{}')];
      const { id, result, messages } = await trial([...bad.map((message) => ({ message })), HELLO], {
        credit: {},
      });
      expect(result).toMatchObject({ reward: 1, turns: 5 });
      const corrections = ['not valid JSON', 'need a string "command"', 'no tool "python"'];
      expect(messages.slice(2, 8)).toEqual(
        bad.flatMap((message, n) => [
          message,
          { role: 'tool', tool_call_id: 'call_0', content: expect.stringContaining(corrections[n]) },
        ]),
      );
      const { stdout } = await deployment.cli(['show', id]).exited;
      expect(stdout.match(/^ {2}! .*/gm)).toEqual(corrections.map((text) => expect.stringContaining(text)));
    },
  );

  test.concurrent('kills a command at its timeout, shows what it printed, and goes on', async () => {
    const { result, messages } = await trial(['echo begun; sleep 600', HELLO], {
      agent: { command_timeout_sec: 5 },
    });
    expect(messages[3].content).toMatch(/timed out.*\nbegun/);
    expect(result.reward).toBe(1);
  });
});

describe('work is verified and scored when the loop ends on', () => {
  const scored = (stop_reason, turns) => ({ status: 'scored', reward: 1, error: null, stop_reason, turns });

  test.concurrent('the turn limit', async () => {
    const { result } = await trial(() => HELLO, { agent: { max_turns: 2 } });
    expect(result).toMatchObject(scored('max_turns', 2));
  });

  test.concurrent('four malformed replies in a row', async () => {
    const { result } = await trial(({ turn }) => (turn === 0 ? HELLO : says('I am done.')));
    expect(result).toMatchObject(scored('format_errors', 5));
  });

  test.concurrent('an endpoint that refuses the malformed call that it sampled', async () => {
    const { result } = await trial([
      HELLO,
      { message: toolCall('bash', '{') },
      { status: 400, body: 'Expecting property name enclosed in double quotes' },
    ]);
    expect(result).toMatchObject(scored('format_errors', 2));
    const unrelated = await trial([
      HELLO,
      { message: toolCall('bash', '{') },
      { status: 400, body: 'No such adapter' },
    ]);
    expect(unrelated.result).toMatchObject({ status: 'failed', reward: null });
  });

  test.concurrent(
    'never an overflow that only the token limit caused, nor one of the first prompt',
    async () => {
      const overflow = { status: 400, body: 'The maximum context length is 4096 tokens' };
      const fits = await trial(({ turn, body }) => (body.max_tokens ? overflow : ([HELLO][turn] ?? SUBMIT)), {
        limits: { max_seq_len: 4096 },
      });
      expect(fits.result).toMatchObject(scored('submitted', 2));
      expect((await trial([overflow])).result).toMatchObject({
        status: 'failed',
        reward: null,
        error: { kind: 'policy_server' },
      });
    },
  );

  test.concurrent('a context overflow', async () => {
    const { result } = await trial([
      HELLO,
      { status: 400, body: 'The maximum context length is 4096 tokens' },
    ]);
    expect(result).toMatchObject(scored('context_overflow', 1));
  });

  test.concurrent('the response length, which also caps each reply', async () => {
    const { result, calls } = await trial(() => HELLO, { limits: { response_length: 45 } });
    expect(result).toMatchObject(scored('response_length', 3));
    expect(calls.map((call) => call.body.max_tokens)).toEqual([45, 35, 15]);
  });

  test.concurrent.each([
    ['a command', () => 'sleep 600'],
    ['a call to the policy', stall],
  ])('the agent timeout, during %s', async (_during, answer) => {
    const { result } = await trial(({ turn }) => (turn === 0 ? HELLO : answer()), {
      limits: { agent_timeout_sec: 8 },
    });
    expect(result).toMatchObject({ status: 'scored', reward: 1, stop_reason: 'agent_timeout' });
  });
});

describe('a policy endpoint', () => {
  test.concurrent('is asked the same again after a transient error, which the result lists', async () => {
    const faults = [{ status: 503 }, { status: 429 }, { ...bashes('touch partial'), finish_reason: 'abort' }];
    const { result, calls, outputs } = await trial(
      ({ turn }) => faults.shift() ?? (turn === 0 ? `ls; ${HELLO}` : SUBMIT),
    );
    expect(result).toMatchObject({ reward: 1, turns: 2 });
    expect(outputs[0]).toBe('');
    expect(calls[3].body).toEqual(calls[0].body);
    expect(result.retries.filter(({ step }) => step === 'policy').map(({ cause }) => cause)).toEqual(
      ['HTTP 503', 'HTTP 429', 'aborted generation'].map((cause) => expect.stringContaining(cause)),
    );
  });

  test.concurrent('that answers 4xx fails the trial at once, with no reward', async () => {
    const { result, calls } = await trial([HELLO, { status: 404, body: 'no such model' }]);
    expect(result).toMatchObject({
      status: 'failed',
      reward: null,
      turns: 1,
      error: { kind: 'policy_server' },
    });
    expect(result.error.message).toMatch(/404: no such model.*model name/);
    expect(calls).toHaveLength(2);
  });

  test.concurrent('that stays down fails the trial, with no reward', async () => {
    const { result } = await trial([HELLO, { status: 500 }], { policy: { retry_sec: 0.5 } });
    expect(result).toMatchObject({ status: 'failed', reward: null, error: { kind: 'policy_server' } });
  });
});

describe('the verdict', () => {
  const judged = async (script, files = {}) =>
    (await trial([], { agent: { name: 'nop' }, files: { ...verifier(script), ...files } })).result;

  test.concurrent.each([
    ['oracle', 1],
    ['nop', 0],
  ])('for the %s agent is %d', async (name, reward) => {
    const files = { 'solution/solve.sh': `${HELLO}; exit 7` };
    const { result, calls } = await trial([], { agent: { name }, files });
    expect(result).toMatchObject({ status: 'scored', reward, rewards: { reward }, stop_reason: 'submitted' });
    expect(calls).toEqual([]);
  });

  test.concurrent('is reward.json before reward.txt, whatever the exit code', async () => {
    const result = await judged(
      `echo 1 >$logs/reward.txt; echo '{"style": 2, "reward": -0.5}' >$logs/reward.json; exit 1`,
    );
    expect(result).toMatchObject({ status: 'scored', reward: -0.5, rewards: { style: 2, reward: -0.5 } });
  });

  test.concurrent.each([
    ['empty', ': >$logs/reward.txt', /reward.txt is empty/],
    ['NaN', 'echo NaN >$logs/reward.txt', /"NaN", which is not a finite number/],
    ['missing', 'echo pytest is not installed', /wrote neither.*pytest is not installed/],
  ])("is the verifier's failure, and never 0, when the reward is %s", async (_what, script, message) => {
    const result = await judged(script);
    expect(result).toMatchObject({
      status: 'failed',
      reward: null,
      rewards: null,
      error: { kind: 'verifier' },
    });
    expect(result.error.message).toMatch(message);
  });

  test.concurrent('is 0 when the work makes the verifier time out, and the result says so', async () => {
    const result = await judged('echo 1 >$logs/reward.txt; [[ -e solved ]] || sleep 600', {
      'task.toml': '[verifier]\ntimeout_sec = 3',
      'solution/solve.sh': '#!/bin/bash\ntouch solved\n',
    });
    expect(result).toMatchObject({ status: 'scored', reward: 0, verifier_timed_out: true });
  });

  test.concurrent('owes nothing to a planted reward, and the agent sees no tests or solution', async () => {
    const { result, outputs } = await trial([
      `echo '{"reward": 1}' >$TRIALFLOW_LOGS_DIR/verifier/reward.json`,
      'find .. -name test.sh -o -name solve.sh -o -name reward.json',
    ]);
    expect(outputs[1]).toMatch(/^\S+reward.json\n$/);
    expect(result).toMatchObject({ status: 'scored', reward: 0 });
  });

  test.concurrent('in a fresh sandbox owes nothing to a process that keeps planting one', async () => {
    const loop = `while sleep 0.05; do echo '{"reward": 1}' >$TRIALFLOW_LOGS_DIR/verifier/reward.json; done &>/dev/null &`;
    const { result } = await trial([loop], { verify: 'fresh' });
    expect(result).toMatchObject({ status: 'scored', reward: 0 });
  });

  test.concurrent(
    'in a fresh sandbox is 0, not null, when the agent keeps its work from being exported',
    async () => {
      const { result } = await trial(['rm -rf ../state/git'], { verify: 'fresh' });
      expect(result).toMatchObject({ status: 'scored', reward: 0, stop_reason: 'sandbox_broken' });
    },
  );

  test.concurrent('in a fresh sandbox is still given when the agent removes its workspace', async () => {
    const files = { 'environment/hello.txt': 'hello' };
    const { result } = await trial(['mv "$PWD" "$PWD.gone"'], {
      files,
      verify: 'fresh',
      agent: { max_turns: 1 },
    });
    expect(result).toMatchObject({ status: 'scored', reward: 0 });
  });
});
