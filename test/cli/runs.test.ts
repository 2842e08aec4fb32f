/** What a user does with runs once they exist, and a run on a deployment's workers. */
import { afterAll, beforeAll, expect, jest, test } from '@jest/globals';
import { execFileSync } from 'node:child_process';
import { existsSync, readFileSync, rmSync, utimesSync } from 'node:fs';
import { join } from 'node:path';
import { GatewayRunner } from '../../cli/batch/gateway-runner';
import { DirectoryStore } from '../../store/directory';
import { listDir } from '../../system/files';
import { writeTokenizer } from '../activities/policy/tokens/fixture';
import { Deployment } from '../support/deployment';
import { startPolicy, SUBMIT } from '../support/policy';
import { eventually, runCli } from '../support/processes';
import { skipping } from '../support/skip';
import { tempDir } from '../support/tasks';

const tasks = { second: { 'instruction.md': 'The second.' }, third: { 'instruction.md': 'The third.' } };
const deployment = new Deployment({ sandbox: 'local', tasks });
const cli = (...args) => deployment.cli(args).exited;
let policy, endpoint, summary;

beforeAll(async () => {
  policy = await startPolicy(({ body, turn }) => {
    if (body.model === 'broken') return { status: 500, body: 'CUDA is on fire' };
    const solves = body.model === 'new' || JSON.stringify(body.messages).includes('The second.');
    return turn === 0 && solves ? 'echo hello >hello.txt' : SUBMIT;
  });
  endpoint = (model) => ['--base-url', policy.url, '--model', model];
  await deployment.start();
  await cli('run', deployment.tasksDir, '--name', 'old', ...endpoint('old'));
  summary = await cli(
    'run',
    deployment.tasksDir,
    '--name',
    'new',
    '--limit',
    '2',
    '--max-seq-len',
    '9000',
    ...endpoint('new'),
  );
});
afterAll(async () => {
  await deployment.close();
  policy.close();
});

test('a run stops early on an endpoint that never works, and says why', async () => {
  const { code, stderr } = await cli(
    'run',
    'hello',
    '-k',
    '100',
    '--name',
    'broken',
    '--max-concurrent',
    '16',
    ...endpoint('broken'),
  );
  expect(stderr).toMatch(
    /retrying: .*CUDA is on fire.*Stopped early, because the endpoint has not served one call: HTTP 500: CUDA is on fire/s,
  );
  expect(code).toBe(1);
});

test('a run reports its mean, time and tokens, and is listed and shown by name', async () => {
  expect(summary.stderr).toMatch(/^\[1\/2\].* mean 1, \d+ s so far, about \d+ s left$/m);
  expect(summary.stdout).toMatch(/2 of 2 scored.*440 prompt tokens, 40 completion tokens/s);
  expect((await cli('runs')).stdout).toMatch(/^new +2 of 2 +1 .* bash agent on new\nold +3 of 3 +0.333/m);
  expect((await cli('show', 'old')).stdout).toMatch(
    /^old: 3 of 3 trials finished\nbash agent on old, run old.*mean reward 0.333/s,
  );
  const listed = (await cli('ls', '--run', 'old', '--max-reward', '0', '--json')).stdout.trim().split('\n');
  expect(listed.map((line) => JSON.parse(line).task).sort()).toEqual(['hello', 'third']);
  const { id } = JSON.parse((await cli('ls', '--run', 'new', '--limit', '1', '--json')).stdout);
  const { body } = await deployment.http('GET', `/v1/trials/${id}/request`);
  expect(body).toMatchObject({ run: 'new', request: { limits: { max_seq_len: 9000 } } });
});

test('a run keeps its samples under --limit, and show takes one of its groups', async () => {
  await cli('run', deployment.tasksDir, '--name', 'old', '--limit', '1', ...endpoint('old'));
  expect((await cli('runs')).stdout).toMatch(/^old +3 of 3/m);
  const { group } = JSON.parse((await cli('ls', '--run', 'old', '--limit', '1', '--json')).stdout);
  expect((await cli('show', group)).stdout).toContain('1 of 1 trial finished');
});

test('compare pairs the tasks', async () => {
  expect(JSON.parse((await cli('compare', 'old', 'new', '--json')).stdout)).toMatchObject({
    b: { name: 'new', mean_reward: 1 },
    difference: 0.5,
    changed: [{ task: 'hello', a: 0, b: 1 }],
    only_a: 1,
  });
  expect((await cli('compare', 'old', 'new')).stdout).toMatch(
    /over 2 tasks: \+0.5 \(95% interval -5.853 to \+6.853\).*hello +0 +1 +\+1/s,
  );
});

const sft = join(tempDir(), 'sft.jsonl');
test('an sft export has the rewarded conversations, with their tools', async () => {
  expect((await cli('export', 'old', '--format', 'sft', '--min-reward', '1', '--out', sft)).stdout).toContain(
    '1 conversation ',
  );
  const { messages, tools } = JSON.parse(readFileSync(sft, 'utf8'));
  expect(messages.map(({ role }) => role)).toEqual(['system', 'user', 'assistant', 'tool', 'assistant']);
  expect(messages[2].tool_calls[0].function).toEqual({
    name: 'bash',
    arguments: { command: 'echo hello >hello.txt' },
  });
  expect(tools).toEqual(policy.calls[0].body.tools);
});

const TRL = process.env.TRIALFLOW_TEST_TRL_PYTHON;
skipping(TRL ? undefined : 'TRIALFLOW_TEST_TRL_PYTHON is not set').test("TRL's SFTTrainer takes it", () => {
  const tokenizer = tempDir();
  writeTokenizer(tokenizer, 'chatml');
  const text = execFileSync(TRL, [join(__dirname, 'sft_reads.py'), sft, tokenizer], {
    stdio: 'pipe',
  }).toString();
  expect(text).toMatch(
    /Tools:.*"name": "bash".*<tool_call>.*"arguments": {"command": "echo hello >hello.txt"}/s,
  );
});

test("a run on the deployment's workers outlives its gateway, goes on, and has a report", async () => {
  const dataDir = tempDir();
  const elsewhere = (...args) => runCli([...args, '--data-dir', dataDir]);
  const run = (k) =>
    elsewhere('run', 'hello', 'third', '-k', k, '--name', 'far', '--url', deployment.url, ...endpoint('new'));
  const labels = { 'trialflow.run': 'far' };
  await deployment.http('POST', '/v1/pause', { labels });
  const running = run('1');
  await eventually(
    'both trials',
    async () => (await deployment.http('GET', '/v1/trials?label=trialflow.run=far')).body.trials.length === 2,
  );
  await deployment.gateway.stop('SIGKILL');
  await deployment.startGateway();
  await deployment.http('POST', '/v1/resume');
  expect(await running).toMatchObject({
    code: 0,
    stdout: expect.stringContaining('2 of 2 scored, mean reward 1'),
  });
  expect(await run('2')).toMatchObject({
    stderr: expect.stringContaining('2 of 4 trials are scored'),
    stdout: expect.stringContaining('pass@2 1'),
  });
  expect((await elsewhere('report', '-o', join(dataDir, 'far.html'))).stdout).toContain('4 trials');
  const { trials } = (await deployment.http('GET', '/v1/trials?run=far')).body;
  expect(new Set(trials.map(({ group }) => group)).size).toBe(2);
  expect(existsSync(join(dataDir, 'temporal'))).toBe(false);
  expect(await elsewhere('run', 'absent', '--agent', 'nop', '--url', deployment.url)).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('absent'),
  });
});

test('a run with checkpoints is forked, here and by URL, then shown and exported', async () => {
  const dir = deployment.addTask('forked');
  const kept = ['--checkpoint-every', '1', '--json'];
  const { id, reward } = JSON.parse(
    (await cli('run', 'forked', '--sampling', '{"seed": 5, "top_p": 0.5}', ...endpoint('new'), ...kept))
      .stdout,
  );
  rmSync(dir, { recursive: true });
  const fork = (turn, ...flags) => cli('fork', id, '--turn', turn, ...flags);
  const [early, late] = await Promise.all([
    fork('0', '-n', '2', '--model', 'idle', '--sampling', '{"seed": 8}', '--name', 'early'),
    fork('1', '--name', 'late', '--url', deployment.url, ...kept),
  ]);
  expect([reward, early.stdout]).toEqual([1, expect.stringContaining(`Value of ${id} at turn 0: 0, from 2`)]);
  const asked = policy.calls.flatMap(({ body }) =>
    body.model === 'idle' ? `${body.seed} ${body.top_p}` : [],
  );
  expect(asked.sort()).toEqual(['8 0.5', '9 0.5']);
  const child = JSON.parse(late.stdout);
  expect(child).toMatchObject({ reward: 1, fork_of: { trial: id, turn: 1 } });

  const out = tempDir();
  const [shown, group, refused] = await Promise.all([
    cli('show', child.id),
    cli('show', 'early'),
    fork('7'),
    ...['sft', 'atif'].map((format) => cli('export', 'late', '--format', format, '--out', join(out, format))),
  ]);
  expect(shown.stdout).toMatch(
    /Forked from \S+ at turn 1\n.*Turn 0 \(inherited\).*Turn 1\n.*Checkpoints: turns 0, 1 \(all exact\); the end/s,
  );
  expect(group.stdout).toContain('at turn 0: 0, from 2 scored forks');
  expect(refused).toMatchObject({ code: 2, stderr: expect.stringContaining('These turns have one: 0, 1.') });
  const read = (...path) => JSON.parse(readFileSync(join(out, ...path), 'utf8'));
  const replies = read('sft').messages.filter(({ role }) => role === 'assistant');
  expect(replies.map(({ weight }) => weight)).toEqual([0, undefined]);
  const steps = read('atif', `${child.id}.json`).steps;
  expect(steps.map((step) => step.is_copied_context)).toEqual([true, true, true, undefined]);
});

test('rm asks first and removes a run whole, and gc then frees its task', async () => {
  deployment.addTask('brief', { 'instruction.md': 'Used once.' });
  const { id, task_sha256 } = JSON.parse(
    (await cli('run', 'brief', '--agent', 'nop', '--name', 'brief', '--json')).stdout,
  );
  expect(await cli('rm', 'brief')).toMatchObject({
    code: 2,
    stderr: expect.stringMatching(/Delete brief, with 1 trial.*--yes/s),
  });
  expect((await cli('rm', 'brief', '--yes')).stdout).toContain('Deleted 1 trial');
  await eventually(
    'Temporal to forget it',
    async () => (await deployment.http('GET', `/v1/trials/${id}`)).status === 404,
  );
  expect(listDir(deployment.trialsDir).filter((name) => name.startsWith('brief'))).toEqual([]);
  utimesSync(join(deployment.trialsDir, `_task-${task_sha256}`, 'task.json'), 0, 0);
  expect((await cli('gc')).stdout).toMatch(/1 task that no trial refers to \(\d+ kB\)/);
});

test('a run by URL knows a refused cancel from an early one, and looks at its whole window', async () => {
  const runner = new GatewayRunner(deployment.url, 'far', new DirectoryStore(tempDir()));
  await expect(runner.cancel('no id')).rejects.toThrow('answered 400');
  await expect(runner.cancel('not-yet-submitted')).resolves.toBeUndefined();

  const asked = jest.spyOn(globalThis, 'fetch');
  await runner.look(new Set());
  const [[url], reply] = [asked.mock.calls[0], await asked.mock.results[0].value];
  asked.mockRestore();
  expect([new URL(String(url)).searchParams.get('limit'), reply]).toMatchObject(['512', { status: 200 }]);
});
