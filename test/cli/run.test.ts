/** One dataset's run under a mini-swe-agent config: killed, gone on with, and exported. */
import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { execFileSync } from 'node:child_process';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { HELLO } from '../support/trials';
import { Deployment, NOTHING } from '../support/deployment';
import { startPolicy, SUBMIT, toolCall, type Answer, type PolicyCall } from '../support/policy';
import { eventually } from '../support/processes';
import { skipping } from '../support/skip';
import { tempDir, writeFiles } from '../support/tasks';

const jsonLines = (text) =>
  text
    .trimEnd()
    .split('\n')
    .map((line) => JSON.parse(line));
const readJson = (...path) => JSON.parse(readFileSync(join(...path), 'utf8'));

const python = process.env.TRIALFLOW_TEST_HARBOR_PYTHON;
const harborReads = (job) =>
  JSON.parse(execFileSync(python, [join(__dirname, 'harbor_reads.py'), job]).toString());

const CONFIG = `agent:
  system_template: You have {{ step_limit }} turns.
  instance_template: 'Task: {{ task | trim }}'
  step_limit: 7
  max_consecutive_format_errors: 2
environment:
  cwd: sub
  timeout: 600
  env: { GREETING: bonjour }
  forward_env: [FORWARDED]
  interpreter: [bash, -u, -c]
model:
  observation_template: '{{ n_model_calls }}: {{ output.output | length }} {{ output.output[-24:] | tojson }}'
  format_error_template: Call bash. ({{ finish_reason }})
  model_name: hosted_vllm/org/model
  model_kwargs: { temperature: 0.5, drop_params: true }
`;
const LOOK = 'printf "%20000s"; echo $GREETING $FORWARDED ${PWD##*/} ${-//[^u]}';

const scratch = writeFiles(join(tempDir(), 'mes données'), {
  'agent.yaml': CONFIG,
  'train é.jsonl': [
    { prompt: '', metadata: { instance_id: 'easy', agent_name: 'mini-swe-agent' } },
    { prompt: [], extra_info: { instance_id: 'outage' } },
    { instance_id: 'slow' },
    { metadata: { instance_id: 'hello', agent_name: 'oracle' } },
  ]
    .map((row) => JSON.stringify(row))
    .join('\r\n'),
});
const task = (name) => [name, { 'instruction.md': `${name}\n`, 'environment/sub/keep': '' }];
const STAGED = {
  'task.toml': '[[steps]]\nname = "one"\n[[steps]]\nname = "two"\n',
  'steps/one/instruction.md': 'One.',
  'steps/one/solution/solve.sh': '#!/bin/bash\necho first',
  'steps/two/instruction.md': 'Two.',
  'steps/two/solution/solve.sh': `#!/bin/bash\n${HELLO}`,
};
const deployment = new Deployment({
  sandbox: 'local',
  tasks: { ...Object.fromEntries(['easy', 'outage', 'slow', 'mute'].map(task)), staged: STAGED },
  flags: ['--agent-config', join(scratch, 'agent.yaml')],
  env: { FORWARDED: 'hi' },
});

let policy;
let isMended = false;
const callsFor = (name) => policy.calls.filter(({ body }) => body.messages[1].content === `Task: ${name}`);

function answer({ body, turn }: PolicyCall): Answer {
  const name = body.messages[1].content.slice('Task: '.length);
  if (name === 'mute') return { message: { role: 'assistant', content: 'Hm.' } };
  if (name === 'outage' && (!isMended || body.seed === 1)) return { status: 403 };
  const waiting = `until [[ -e '${scratch}/mended' ]]; do sleep 0.1; done`;
  const work = name === 'slow' ? waiting : body.seed === 0 ? `cd .. && ${HELLO}` : 'true';
  const broken = {
    message: { ...toolCall('bash', '{"command'), reasoning_content: 'Half an emoji: \ud83d' },
  };
  return [LOOK, work, broken, SUBMIT][turn];
}

const run = (...flags) =>
  deployment.cli([
    'run',
    join(scratch, 'train é.jsonl'),
    '-k',
    '2',
    '--base-url',
    policy.url,
    '--sampling',
    '{"seed": 0}',
    '--json',
    ...flags,
  ]);
const exported = (...flags) => deployment.cli(['export', ...flags]).exited;

beforeAll(async () => void (policy = await startPolicy(answer)));
afterAll(async () => {
  policy.close();
  await deployment.close();
});

let results;
const resultOf = (name, sample) =>
  results.find(({ id, task }) => task === name && new RegExp(`-${sample}(-r1)?$`).test(id));

test('the same command keeps what was scored, joins what was running, and draws again what failed', async () => {
  const first = run();
  await eventually(
    'all but the slow trials',
    () => first.output.stderr.includes('[6/8]') && callsFor('slow').length === 4,
  );
  const before = jsonLines((await first.stop('SIGTERM')).stdout);
  expect(before.filter(({ status }) => status === 'failed')).toHaveLength(2);

  isMended = true;
  writeFiles(scratch, { mended: '' });
  const { code, stdout, stderr } = await run().exited;
  results = jsonLines(stdout);
  expect(results).toEqual(expect.arrayContaining(before.filter(({ status }) => status === 'scored')));
  expect(results.map(({ id, reward }) => `${id.replace(/-\w{8}/, '')} ${reward}`).sort()).toEqual([
    'easy-0 1',
    'easy-1 0',
    'hello-0 1',
    'hello-1 1',
    'outage-0-r1 1',
    'outage-1-r1 null',
    'slow-0 0',
    'slow-1 0',
  ]);
  expect([callsFor('easy').length, callsFor('slow').length]).toEqual([8, 8]);
  expect(code).toBe(1);
  expect(stderr).toMatch(/Going on with the run train-e-\w{8}: 4 of 8 trials are scored/);
  expect(stderr).toMatch(/scored +submitted +7 +0.571\nfailed +policy_server +1 +-\n/);
  expect(stderr).toContain('7 of 8 scored, mean reward 0.571\npass@1 0.625, pass@2 0.667 (3 of 4 groups)\n');
  expect(await deployment.leftovers()).toEqual(NOTHING);
});

test("the policy saw the config's prompts, model, shell and whole output", () => {
  const { body } = callsFor('easy').find(({ turn }) => turn === 3);
  expect(body).toMatchObject({ model: 'org/model', temperature: 0.5 });
  expect(body).not.toHaveProperty('drop_params');
  expect(body.messages.filter(({ role }) => role !== 'assistant').map(({ content }) => content)).toEqual([
    'You have 7 turns.',
    'Task: easy',
    '1: 20017 "       bonjour hi sub u\\n"',
    '2: 0 ""',
    'Call bash. (stop)',
  ]);
});

describe('export', () => {
  const job = join(tempDir(), 'jobs', 'my job');
  beforeAll(async () => expect(await exported('--out', job)).toMatchObject({ code: 0 }));

  test('writes the latest run as a Harbor job, where a failed trial has no reward', async () => {
    const [solved, failed] = [resultOf('easy', 0), resultOf('outage', 1)];
    expect(readJson(job, solved.id, 'result.json')).toMatchObject({
      task_id: { path: join(deployment.tasksDir, 'easy') },
      agent_info: { name: 'trialflow-bash', model_info: { name: 'org/model' } },
      verifier_result: { rewards: { reward: 1 } },
      exception_info: null,
    });
    expect(readJson(job, failed.id, 'result.json')).toMatchObject({
      verifier_result: null,
      exception_info: { exception_type: 'PolicyServerError', exception_message: failed.error.message },
    });
    expect(readJson(job, 'result.json').stats).toMatchObject({ n_completed_trials: 8, n_errored_trials: 1 });
    expect(await exported('--out', job)).toMatchObject({
      code: 2,
      stderr: expect.stringContaining('is not empty'),
    });
  });

  test('writes ATIF steps that hold each call with its answer', async () => {
    const { id } = resultOf('easy', 0);
    const out = tempDir();
    await exported(id, '--format', 'atif', '--out', out);
    const atif = readJson(out, `${id}.json`);
    expect(atif).toEqual(readJson(job, id, 'agent', 'trajectory.json'));
    const step = (turn, args, content) => ({
      tool_calls: [{ tool_call_id: `call_${turn}`, arguments: args }],
      observation: { results: [{ source_call_id: `call_${turn}`, content }] },
    });
    expect(atif.steps).toMatchObject([
      { step_id: 1, source: 'system' },
      { step_id: 2, source: 'user', message: 'Task: easy' },
      { source: 'agent', metrics: { prompt_tokens: 100, completion_tokens: 10 } },
      step(1, { command: `cd .. && ${HELLO}` }, '2: 0 ""'),
      { ...step(0, {}, 'Call bash. (stop)'), reasoning_content: 'Half an emoji: \uFFFD' },
      step(3, { command: SUBMIT }, 'COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT\n'),
    ]);
  });

  test('writes one SWE-bench prediction for each task, whose patch applies', async () => {
    const dir = tempDir();
    const { stderr } = await exported('--format', 'swebench', '--out', join(dir, 'preds.jsonl'));
    expect(stderr).toContain('sample 0 of 2');
    const predictions = jsonLines(readFileSync(join(dir, 'preds.jsonl'), 'utf8'));
    expect(
      predictions.map((line) => [line.instance_id, line.model_name_or_path, line.model_patch !== '']),
    ).toEqual(['easy', 'outage', 'slow', 'hello'].map((name) => [name, 'org/model', name !== 'slow']));
    execFileSync('git', ['apply'], { cwd: dir, input: predictions[0].model_patch });
    expect(readFileSync(join(dir, 'hello.txt'), 'utf8')).toBe('hello\n');
  });

  skipping(python ? undefined : 'TRIALFLOW_TEST_HARBOR_PYTHON names no Python with harbor').test(
    "is read by Harbor's models, its ATIF validator and its viewer",
    () => {
      const found = harborReads(job);
      expect(found).toMatchObject({ trajectories: 8, problems: [], stated: found.computed });
      expect(found.valid_rewards).toEqual(
        Object.fromEntries(results.map(({ id, reward }) => [id, reward !== null])),
      );
      expect(found.jobs.items).toMatchObject([{ name: 'my job', n_total_trials: 8, models: ['model'] }]);
      expect(found.tasks.total).toBe(4);
      expect(Object.fromEntries(found.trials.items.map(({ name, reward }) => [name, reward]))).toEqual(
        Object.fromEntries(results.map(({ id, reward }) => [id, reward])),
      );
      expect(found.pages[resultOf('easy', 0).id].trajectory.steps).toHaveLength(6);
    },
  );
});

test("a name is not lent to other settings, and a server's trials run under its config", async () => {
  const name = readdirSync(deployment.trialsDir).find((entry) => entry.startsWith('train-'));
  const [refused] = await Promise.all([run('--name', name, '--max-turns', '3').exited, deployment.start()]);
  expect(refused).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('was started with other settings'),
  });

  const [mute, shorter, lost] = await Promise.all([
    deployment.run('mute', { task: 'mute', policy: policy.spec }),
    deployment.run('shorter', { task: 'easy', policy: policy.spec, agent: { max_turns: 1 } }),
    deployment.run('lost', { task: 'hello', policy: policy.spec }),
  ]);
  expect(mute).toMatchObject({ stop_reason: 'format_errors', turns: 2 });
  expect(shorter).toMatchObject({ stop_reason: 'max_turns', turns: 1 });
  expect(callsFor('easy').at(-1).body.messages[0].content).toBe('You have 1 turns.');
  expect(lost).toMatchObject({
    reward: null,
    error: { kind: 'task', message: expect.stringMatching(/environment.cwd, .*sub, does not exist/) },
  });
});

test("a task's steps are exported where Harbor has them", async () => {
  await deployment.run('staged', { task: 'staged', agent: { name: 'oracle' } });
  const job = join(tempDir(), 'job');
  expect(await exported('staged', '--out', job)).toMatchObject({ code: 0 });
  expect(readJson(job, 'staged', 'result.json')).toMatchObject({
    verifier_result: { rewards: { reward: 0.5 } },
    step_results: ['one', 'two'].map((step_name, reward) => ({
      step_name,
      verifier_result: { rewards: { reward } },
    })),
  });
  const step = join(job, 'staged', 'steps', 'one');
  expect(readJson(step, 'agent', 'trajectory.json').steps).toMatchObject([
    { observation: { results: [{ content: 'first\n' }] } },
  ]);
  if (python)
    expect(harborReads(job)).toMatchObject({
      trajectories: 3,
      problems: [],
      valid_rewards: { staged: true },
    });
});
