/** The manual's shell and TypeScript examples, run with only their addresses and placeholders filled in. */
import { afterAll, afterEach, beforeAll, expect, test } from '@jest/globals';
import { execFile } from 'node:child_process';
import { mkdirSync, readdirSync, readFileSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { freePort } from '../../temporal/dev-server';
import { needsProgram, withPrograms } from '../activities/programs/installed';
import { startPolicy, SUBMIT } from '../support/policy';
import { eventually } from '../support/processes';
import { needsSandbox } from '../support/skip';
import { makeTask, writeFiles } from '../support/tasks';
import { blocks, read, ROOT, WALKTHROUGH } from './manual';
import { Terminal } from './terminal';

/** Lines that install something, or need a GPU, a trainer or a peer. The trainers' own tests read theirs from the manual. */
const NOT_RUN =
  /^(sudo |pip |harbor run |mini --env|micromamba |npm |python |VLLM_|(\.ci\/with-cluster )?npx tsx bench\/|trialflow serve --tasks-dir examples\/tasks &$)/;
/** These need a cluster, or change the machine. The cluster's suites take the same steps. */
const ELSEWHERE = ['docs/kubernetes.md', 'docs/deploy.md'];
const SHELL = blocks(/^sh$/)
  .filter(({ page }) => page !== WALKTHROUGH && !ELSEWHERE.includes(page))
  .map(({ page, code }) => {
    const lines = code.replaceAll('\\\n', ' ').trim().split('\n');
    return { page, code: lines.filter((line) => !NOT_RUN.test(line)).join('\n') };
  })
  .filter(({ code }) => code !== '');

const SOLVE = "echo hello >hello.txt; sed -i 's/key value _/key value/' parse.sh";
const covered = new Set<string>();
let terminal: Terminal;
let policy: Awaited<ReturnType<typeof startPolicy>>;

/** The block of `page` that holds `marker`, as a function that runs it. */
function example(page: string, marker: string) {
  const { code } = SHELL.find((block) => block.page === page && block.code.includes(marker));
  covered.add(code);
  return (placeholders: Record<string, string> = {}) => {
    const filled = {
      'http://127.0.0.1:8000/v1': policy.url,
      'localhost:11000': `localhost:${terminal.port}`,
      ...placeholders,
    };
    return terminal.run(Object.entries(filled).reduce((text, [from, to]) => text.replaceAll(from, to), code));
  };
}

const inCwd = (...path: string[]) => join(terminal.cwd, ...path);
// It answers 503 until a worker has polled.
const health = () => eventually('health', () => terminal.run('curl localhost:$PORT/health').catch(() => ''));
const LATEST = '$(trialflow ls --limit 1 --json | cut -d\\" -f6)';

beforeAll(async () => {
  policy = await startPolicy(({ turn, body }) => {
    const isToolAgent = (body.tools as unknown[]).length > 1;
    const isTinyAgent = body.messages[0].role === 'user';
    return isToolAgent || (isTinyAgent && turn > 0)
      ? { message: { role: 'assistant', content: 'Done.' } }
      : turn === 0
        ? SOLVE
        : SUBMIT;
  });
  terminal = new Terminal(await freePort());
  await terminal.open();
  symlinkSync(join(ROOT, 'examples'), inCwd('examples'));
  makeTask({}, inCwd('my-tasks', 'hello'));
  writeFiles(terminal.cwd, {
    'train.jsonl': '{"instance_id": "hello"}\n',
    'swebench.yaml': 'agent:\n  system_template: From the config.\n  instance_template: "{{task}}"\n',
  });
});
afterEach(() => terminal.stopServers());
afterAll(async () => {
  policy.close();
  await terminal.deployment.close();
});

const firstRun = example('README.md', 'doctor');
test('a first run with a model', async () => {
  const output = await firstRun({ TRIAL_ID: LATEST });
  expect(output).toContain('8 of 8 scored, mean reward 1');
  expect(output).toContain('+hello');
});

const regrade = example('docs/integrity.md', 'regrade');
const check = example('docs/integrity.md', 'check --run');
test('regrading one of its trials, and proving the task sound', async () => {
  expect(await regrade({ 'TRIAL_ID...': LATEST })).toMatch(/scored +1 /);
  expect(await check()).toMatch(/^sound .*hello$/m);
});

const service = example('README.md', 'serve');
const pause = example('docs/tokens.md', 'pause');
const upgrade = example('docs/operations.md', 'replay-histories');
test('a trial over HTTP, a pause, and the check before an upgrade', async () => {
  expect(await service()).toMatch(/"id":"t1","task":"fix-parser","status":"scored".*"reward":1,/);
  expect(await pause()).toBe('{"paused":[{"run":"exp-7"}]}{"paused":[]}');
  mkdirSync(inCwd('histories'));
  expect(await upgrade({ ID: 't1' })).toMatch(/^ok .*t1\.json$/m);
});

const dataset = example('docs/runs.md', 'train.jsonl');
test('a dataset, its report and its export', async () => {
  expect(await dataset({ 'examples/tasks': 'my-tasks' })).toContain('8 of 8 scored');
  expect(readFileSync(inCwd('train.html'), 'utf8')).toContain('hello');
  expect(readdirSync(inCwd('jobs', 'train')).filter((name) => name.startsWith('hello'))).toHaveLength(8);
});

const configured = example('docs/bash-agent.md', '--agent-config');
test('a mini-swe-agent config', async () => {
  expect(await configured()).toMatch(/scored +1 .*gateway ready/s);
  expect(policy.calls.at(-1).body.messages[0].content).toBe('From the config.');
});

const tools = example('docs/tools.md', '--agent tool');
test('the tool agent, with the built-ins and with a registry', async () => {
  await tools({ URL: policy.url, NAME: 'm' });
  const offered = policy.calls
    .slice(-2)
    .map(({ body }) => (body.tools as { function: { name } }[]).map((tool) => tool.function.name));
  expect(offered).toEqual([
    ['bash', 'view_file', 'edit_file'],
    ['search', 'edit_file'],
  ]);
});

const codex = example('docs/programs.md', '--agent codex');
const tiny = example('docs/programs.md', '--agent tiny');
needsProgram('codex').test('a named program, and one of your own', async () => {
  expect(read('docs/programs.md')).toContain(read('examples/agents/tiny/agent.py'));
  expect(read('docs/programs.md')).toContain(read('examples/agents/tiny.yaml'));
  withPrograms(terminal.deployment);
  const offline = { '--model my-model': '--model my-model --sandbox docker --no-network' };
  expect(await codex(offline)).toMatch(/installed already.*scored +0 +submitted +1/s);
  expect(await tiny(offline)).toMatch(/scored +1 +submitted +2/);
});

const trainer = example('docs/typescript.md', 'trainer.ts');
test('the TypeScript trainer gets a reward and credit for each trial of its group', async () => {
  expect((await trainer()).replace(/^.*worker ready.*\n/m, '')).toMatch(/^(\S+ 1 1\.5\n){4}$/);
});

const launchLine = example('docs/miles.md', 'HARBOR_TASKS_DIR');
test("Harbor's launch line", async () => {
  await launchLine({ '/path/to/tasks': 'my-tasks', '/path/to/trials': 'trials' });
  expect(await health()).toBe('{"status":"ok"}');
});

const fleet = example('docs/operations.md', 'TEMPORAL_ADDRESS');
test('a fleet', async () => {
  await fleet({
    'temporal.internal:7233 TEMPORAL_NAMESPACE=rl': '$SERVER',
    's3://my-bucket/trials': 'trials',
    '/data/tasks': 'my-tasks',
  });
  expect(await health()).toBe('{"status":"ok"}');
});

for (const sandbox of ['bubblewrap', 'swerex']) {
  const run = example('docs/sandboxes.md', `--sandbox ${sandbox}`);
  needsSandbox(sandbox).test(`the bundled tasks in ${sandbox}`, async () => {
    expect(await run({ '~/swerex': process.env.TRIALFLOW_SWEREX_DIR })).toContain(
      '2 of 2 scored, mean reward 1',
    );
  });
}

test('no shell example is left out', () => {
  expect(SHELL.filter(({ code }) => !covered.has(code))).toEqual([]);
});

test('every TypeScript example runs', async () => {
  const examples = blocks(/^ts$/).filter(({ code }) => code.includes("from 'trialflow'"));
  expect(examples.length).toBeGreaterThan(0);
  for (const { code } of examples)
    await promisify(execFile)(process.execPath, ['--input-type=module', '--eval', code], { cwd: ROOT });
});
