import { expect, test } from '@jest/globals';
import { randomBytes } from 'node:crypto';
import { createReadStream, existsSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { connect } from '../../../client';
import { sha256 } from '../../../core/digest';
import { entriesOf } from '../../../core/trajectory';
import { expectExact } from '../../activities/policy/exact';
import { sglang } from '../../activities/policy/mocks/sglang';
import { calling, gate, HELLO, useRig } from '../../activities/policy/rig';
import { saying } from '../../activities/programs/support';
import { NOTHING } from '../../support/deployment';
import { openSandbox, ownerOf } from '../../support/external';
import { eventually } from '../../support/processes';
import { makeTask, tempDir } from '../../support/tasks';

const { deployment, begin } = useRig();
const open = (request?) => openSandbox(deployment, request);
const awaitFile = (name: string) => `until [[ -e ${name} ]]; do sleep 0.05; done`;
const OK = { returncode: 0, timed_out: false };

test.concurrent('a command runs once under its number, before and after the trial ends', async () => {
  const box = await open();
  const count = 'echo x >>ran; wc -l <ran';
  const answers = await Promise.all([box.put(0, count), box.put(0, count)]);
  expect(answers.map(({ body }) => body)).toEqual(Array(2).fill({ output: '1\n', ...OK }));
  expect(await box.put(0, 'echo other')).toMatchObject({
    status: 409,
    body: { error: { code: 'conflict' } },
  });
  await box.put(1, HELLO);

  expect(await box.submit()).toMatchObject({
    status: 'scored',
    reward: 1,
    stop_reason: 'submitted',
    turns: 2,
  });
  expect((await box.submit()).reward).toBe(1);
  expect((await box.put(0, count)).body.output).toBe('1\n');
  expect((await box.put(0, 'echo other')).body.error.code).toBe('conflict');
  expect(await box.put(2, 'true')).toMatchObject({ status: 409, body: { error: { code: 'ended' } } });
  expect(await deployment.leftovers(box.id)).toEqual(NOTHING);
  expect(await deployment.historyText(box.id)).not.toContain(count);
});

test.concurrent('commands overlap, take input, keep errors apart, and are killed by a submit', async () => {
  const box = await open();
  const [first, server] = [
    box.run(`${awaitFile('go')}; echo first`),
    box.run('echo up; touch up; sleep 600', { timeout_sec: 600 }),
  ];
  await box.run(`${awaitFile('up')}; mkdir sub; touch go`);
  expect((await first).output).toBe('first\n');
  expect(
    await box.run('cat; echo "$A" >&2; basename "$PWD"; exit 3', {
      stdin: 'é$x\n',
      env: { A: 'a b' },
      cwd: 'sub',
      separate_stderr: true,
    }),
  ).toEqual({ output: 'é$x\nsub\n', stderr: 'a b\n', returncode: 3, timed_out: false });
  expect((await box.run('od -An -tx1', { stdin_base64: 'AP8K' })).output).toBe(' 00 ff 0a\n');
  expect(await box.run('pwd', { cwd: 'nowhere' })).toMatchObject({
    returncode: 1,
    output: expect.stringContaining('nowhere'),
  });
  expect(await box.run('echo so far; sleep 60', { timeout_sec: 0.3 })).toEqual({
    output: 'so far\n',
    returncode: -1,
    timed_out: true,
  });
  expect((await box.call('PUT', '/commands/99?wait=0.2', { command: 'sleep 20' })).status).toBe(202);

  expect(await box.submit()).toMatchObject({ reward: 0, stop_reason: 'submitted', usage: { commands: 8 } });
  expect(await server).toMatchObject({ output: 'up\n', returncode: 137 });
});

test.concurrent('bad requests are refused by their cause, and cost the trial nothing', async () => {
  const box = await open();
  for (const [order, cause] of [
    [{ command: 1 }, 'command'],
    [{ command: 'x', env: { 'A=B': '' } }, "variable's name"],
    [{ command: 'x', cwd: 'a\0b' }, 'NUL'],
    [{ command: 'x', stdin: '', stdin_base64: '' }, 'stdin or'],
    [{ command: 'x', user: 'nobody-here' }, 'cannot run as'],
    [{ command: 'x', timeout: 1 }, 'timeout'],
  ])
    expect(await box.call('PUT', '/commands/0', order)).toMatchObject({
      status: 400,
      body: { error: { message: expect.stringContaining(cause as string) } },
    });
  expect((await box.call('POST', '/model/v1/chat/completions', {})).body.error.message).toContain(
    'no "policy"',
  );
  await box.run(HELLO);
  expect((await box.submit()).reward).toBe(1);

  await deployment.run('built-in', { agent: { name: 'nop' } });
  expect((await ownerOf(deployment, 'built-in').put(0, 'true')).body.error.message).toContain(
    'Only "external"',
  );
  expect((await ownerOf(deployment, 'unknown').put(0, 'true')).status).toBe(404);
});

test.concurrent('files keep their bytes, and stay inside the sandbox', async () => {
  const [box, outside] = [await open(), tempDir()];
  for (const size of [0, 3, 8 * 2 ** 20, 9 * 2 ** 20 + 1]) {
    const [path, bytes] = [`new dir/-'$(x)\n${size}`, randomBytes(size)];
    expect((await box.write(path, bytes)).status).toBe(200);
    expect(sha256((await box.read(path)).bytes)).toBe(sha256(bytes));
  }
  await box.run(`mkfifo pipe; ln -s ${outside} out; ln -s ${outside}/new dangling`);
  expect(await box.read('absent')).toMatchObject({ status: 404, code: 'no_such_file' });
  for (const path of ['new dir', 'pipe'])
    expect([(await box.read(path)).code, (await box.write(path, 'x')).code]).toEqual([
      'not_a_file',
      'not_a_file',
    ]);
  for (const path of [
    `${outside}/new`,
    `${'../'.repeat(20)}${outside}/new`,
    'out/new',
    'out/deep/new',
    'dangling',
  ])
    expect((await box.write(path, 'x')).code).toBe('permission_denied');
  expect((await box.read('/etc/passwd')).code).toBe('permission_denied');
  expect(['new', 'deep'].filter((name) => existsSync(join(outside, name)))).toEqual([]);

  const rivals = ['a', 'b', 'a', 'b'].map((letter) => letter.repeat(5 * 2 ** 20));
  await Promise.all(rivals.map((text) => box.write('contested', text)));
  expect(rivals.map(sha256)).toContain(sha256((await box.read('contested')).bytes));
  expect((await box.write('contested/below', 'x')).code).toBe('invalid');

  await box.write('hello.txt', 'hello\n');
  async function* cutShort() {
    yield randomBytes(5 * 2 ** 20);
    await sleep(300);
    throw new Error('gone');
  }
  await expect(box.write('hello.txt', cutShort())).rejects.toThrow();
  expect((await box.submit()).reward).toBe(1);
});

test.concurrent('credit and guards apply, with each command or file as a turn', async () => {
  const box = await open({
    credit: { utility: 'reward', blocks: 'all' },
    verify: 'fresh',
    guards: { drop_test_changes: true },
  });
  await box.run('echo a >notes');
  await box.run('ls');
  await box.write('hello.txt', 'hello\n');
  await box.run('ls');
  await box.write('tests/test_a.py', '');
  const result = await box.submit();
  expect(result).toMatchObject({ reward: 1, turns: 5, test_changes: { dropped: true } });
  expect(result.credit.blocks.map(({ start_step, delta }) => [start_step, delta])).toEqual([
    [0, 0],
    [2, 1],
    [4, null],
  ]);
});

// Not beside the others, which can keep this process too busy to call in.
test('a silent owner is aborted, and one that waits or calls in is not', async () => {
  const agent = { idle_timeout_sec: 2 };
  const [silent, present] = [await open({ agent }), await open({ agent })];
  await present.run('sleep 3');
  for (let call = 0; call < 6; call++) await Promise.all([present.call('GET', '/sandbox'), sleep(500)]);
  expect((await present.submit()).status).toBe('scored');
  expect(await deployment.result(silent.id)).toMatchObject({
    status: 'aborted',
    reward: null,
    abort_reason: expect.stringContaining('silent for 2 s'),
  });
  expect(await deployment.leftovers(silent.id)).toEqual(NOTHING);
});

test.concurrent("the agent's limits end it with a score, and the trial's deadline without one", async () => {
  const [slow, busy, late] = await Promise.all([
    open({ limits: { agent_timeout_sec: 2 } }),
    open({ agent: { max_turns: 1 } }),
    open({ limits: { client_timeout_sec: 20 } }),
  ]);
  await slow.run(HELLO);
  // Its owner's own time is not the agent's.
  await sleep(2500);
  expect(await slow.run('sleep 20')).toMatchObject({ timed_out: true });
  expect(await slow.submit()).toMatchObject({ reward: 1, stop_reason: 'agent_timeout' });
  const last = busy.run(`touch begun; sleep 1; ${HELLO}`);
  await eventually('its turn', async () => (await busy.read('begun')).status === 200);
  expect((await busy.run('rm hello.txt')).error.message).toContain('max_turns');
  expect((await last).returncode).toBe(0);
  expect(await busy.submit()).toMatchObject({ reward: 1, stop_reason: 'max_turns' });
  expect(await deployment.result(late.id)).toMatchObject({ status: 'failed', error: { kind: 'deadline' } });
});

test.concurrent(
  "the model's routes give exact tokens and credit, and sample once for a repeated key or a hang-up",
  async () => {
    const held = gate();
    const script = async (_, index) =>
      [calling('ls'), calling(HELLO), (await (index === 2 && held.opened), saying('Done.'))][index];
    const played = await begin(sglang, script, {
      agent: { name: 'external' },
      credit: { utility: 'reward' },
    });
    const box = ownerOf(deployment, played.id);
    await box.run('echo set-up');
    const body = {
      messages: [{ role: 'user', content: 'Work.' }] as object[],
      tools: [{ type: 'function', function: { name: 'bash' } }],
    };
    const ask = (headers = {}) => box.call('POST', '/model/v1/chat/completions', body, headers);
    for (const key of ['a', 'b']) {
      const [{ message }] = (await ask({ 'idempotency-key': key })).body.choices;
      expect((await ask({ 'idempotency-key': key })).body.choices[0].message).toEqual(message);
      const [{ id, function: call }] = message.tool_calls;
      body.messages.push(message, {
        role: 'tool',
        tool_call_id: id,
        content: (await box.run(JSON.parse(call.arguments).command)).output,
      });
    }
    const impatient = new AbortController();
    const url = `${deployment.url}/v1/trials/${box.id}/model/v1/chat/completions`;
    const streamed = {
      method: 'POST',
      headers: { 'content-type': 'application/json' },
      body: JSON.stringify({ ...body, stream: true }),
    };
    fetch(url, { ...streamed, signal: impatient.signal }).catch(() => undefined);
    await eventually('the third call', () => played.calls.length === 3);
    impatient.abort();
    await sleep(500);
    held.open();
    expect(await (await fetch(url, streamed)).text()).toMatch(/"Done\.".*data: \[DONE]/s);

    await box.submit();
    const trial = await played.finish();
    expect(trial.calls).toHaveLength(3);
    expectExact(trial);
    expect(trial.result).toMatchObject({
      reward: 1,
      turns: 3,
      credit: { blocks: [{ start_step: 1, delta: 1 }] },
    });
    expect(entriesOf(trial.entries, 'command').map(({ turn }) => turn)).toEqual([0, 0, 1]);
    expect((await deployment.cli(['show', box.id]).exited).stdout).toMatch(/Turn 1\n {2}\$ echo hello/);
  },
);

test.concurrent('a first prompt that does not fit is no score, even after commands', async () => {
  const played = await begin(sglang, [], { agent: { name: 'external' }, limits: { max_seq_len: 20 } });
  const box = ownerOf(deployment, played.id);
  await box.run('true');
  const { body } = await box.call('POST', '/model/v1/chat/completions', {
    messages: [{ role: 'user', content: 'x y '.repeat(50) }],
  });
  expect(body.error.code).toBe('ended');
  expect(await box.submit()).toMatchObject({ status: 'failed', error: { kind: 'policy_server' } });
});

test('the TypeScript client uploads a task, works through its steps, and cancels what it leaves', async () => {
  const client = await connect({ dataDir: deployment.dataDir, trialsDir: deployment.trialsDir });
  try {
    const task = await client.uploadTask(
      makeTask({
        'task.toml': '[[steps]]\nname = "a"\n[[steps]]\nname = "b"\n',
        'steps/a/instruction.md': 'First.',
        'steps/b/instruction.md': 'Second.',
      }),
    );
    const box = await client.sandbox({ task, agent: { idle_timeout_sec: 2 } });
    expect([box.instruction, (await box.run('cat', { stdin: Buffer.from('in') })).output]).toEqual([
      'First.',
      'in',
    ]);
    expect([await box.nextStep(), box.instruction]).toEqual([true, 'Second.']);
    expect((await ownerOf(deployment, box.id).call('POST', '/submit?step=0')).body.status).toBe('running');
    await sleep(3000);
    await box.write('hello.txt', 'hello\n');
    await expect(box.read('absent')).rejects.toMatchObject({ code: 'no_such_file' });
    await expect(box.write('copy', () => createReadStream(join(tempDir(), 'absent')))).rejects.toThrow(
      'ENOENT',
    );
    expect((await box.submit()).reward).toBe(0.5);

    const spent = await client.sandbox({ task, agent: { max_turns: 1 } });
    await spent.run(HELLO);
    await expect(spent.run('true')).rejects.toMatchObject({ code: 'ended' });
    await spent.close();
    expect((await spent.submit()).reward).toBe(1);

    const left = await client.sandbox('hello');
    await left[Symbol.asyncDispose]();
    expect((await client.get(left.id)).status).toBe('aborted');
    await expect(left.run('true')).rejects.toMatchObject({ code: 'ended' });
  } finally {
    await client.close();
  }
});
