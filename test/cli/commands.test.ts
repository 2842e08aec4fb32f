import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { listDir } from '../../system/files';
import { isAlive, stampOf } from '../../system/processes';
import { startPolicy } from '../support/policy';
import { eventually, runCli, startCli, type Cli } from '../support/processes';
import { makeTask, tempDir, writeFiles } from '../support/tasks';
import { HELLO } from '../support/trials';

const jsonLines = (text) =>
  text
    .trimEnd()
    .split('\n')
    .map((line) => JSON.parse(line));
const serverOf = (dataDir) =>
  JSON.parse(readFileSync(join(dataDir, 'temporal', 'server.json'), 'utf8')).process;

function expectNothingLeft(dataDir) {
  expect([...listDir(join(dataDir, 'slots')), ...listDir(join(dataDir, 'local'))]).toEqual([]);
  expect(isAlive(serverOf(dataDir))).toBe(false);
}

/** Starts a run whose one command never ends, and waits until that command is running. */
async function startStuckRun(dataDir, ...flags) {
  const dir = tempDir();
  writeFiles(dir, { 'replay.json': JSON.stringify([`echo $$ >${dir}/pid; exec sleep 600`]) });
  const policy = ['--replay', join(dir, 'replay.json'), '--command-timeout', '600'];
  const run = startCli([
    'run',
    makeTask(),
    ...policy,
    '--sandbox',
    'local',
    '--json',
    '--data-dir',
    dataDir,
    ...flags,
  ]);
  const pid = await eventually(
    'the command',
    () => existsSync(join(dir, 'pid')) && Number(readFileSync(join(dir, 'pid'))),
  );
  return { run, command: stampOf(pid) };
}

describe('the demo', () => {
  const dataDir = tempDir();
  const cli = (...args) => runCli([...args, '--data-dir', dataDir]);
  let demo;
  beforeAll(async () => void (demo = await cli('demo')));

  test('says that its policy is a script, prints its table and the way to the UI, and leaves nothing', () => {
    expect(demo.code).toBe(0);
    expect(demo.stdout).toContain('The policy is a recorded script');
    const rows = demo.stdout.match(/^\S+-\d .*/gm).map((row) => row.split(/ {2,}/).slice(1));
    expect(rows).toEqual([
      ['fix-parser', 'scored', '1', 'submitted', '5', '+1.5 for parse.sh (turn 2)'],
      ['fix-parser', 'scored', '0', 'submitted', '3', '0 for README.md (turn 1)'],
      ['fix-parser', 'scored', '0', 'submitted', '3', '-0.5 for parse.sh (turn 1)'],
      ['fix-parser', 'scored', '0', 'max_turns', '8', 'no eligible edit'],
      ['slugify', 'scored', '1', 'submitted', '5', '+1.5 for slugify.sh (turns 1-2)'],
      ['slugify', 'scored', '0', 'submitted', '4', '+0.25 for slugify.sh (turn 1)'],
    ]);
    expect(demo.stdout).toContain(`trialflow ui --data-dir '${dataDir}'`);
    expect(demo.stderr).toContain('[6/6]');
    expectNothingLeft(dataDir);
  });

  test('names a trial whose turns, patch, verdict and credit `show` prints', async () => {
    const { stdout } = await cli('show', /trialflow show (\S+)/.exec(demo.stdout)[1]);
    expect(stdout).toMatch(
      /Turn 2\n {2}\$ sed .*changed: parse.sh.*\+while IFS='=' read -r key value;.*Verdict: reward 1.*\(selected\) +turn 2 +ok +\+1.5/s,
    );
  });
});

describe('commands that share a data directory', () => {
  const dataDir = tempDir();
  const cli = (args, env?) => runCli([...args, '--data-dir', dataDir, '--sandbox', 'local'], env);
  let ui: Cli;
  let uiUrl;
  let server;
  beforeAll(async () => {
    ui = startCli(['ui', '--data-dir', dataDir]);
    [uiUrl] = await eventually('the address of the UI', () => /http:\/\/[\d.:]+/.exec(ui.output.stdout));
    server = serverOf(dataDir);
  });
  afterAll(() => ui.stop());

  test('run samples each task of a folder from an endpoint, with its key, and prints only results', async () => {
    const [folder, alone] = [tempDir(), makeTask()];
    for (const name of ['one', 'two words']) makeTask({}, join(folder, name));
    const policy = await startPolicy([HELLO]);
    const endpoint = ['--base-url', policy.url, '--model', 'm', '--sampling', '{"seed": 7}'];
    const { code, stdout, stderr } = await cli(
      ['run', folder, alone, '-k', '2', ...endpoint, '--label', 'run=a', '--json'],
      {
        OPENAI_API_KEY: 'sk-test',
      },
    ).finally(policy.close);
    expect(code).toBe(0);
    expect(
      jsonLines(stdout)
        .map(({ task, reward }) => `${task} ${reward}`)
        .sort(),
    ).toEqual(['one 1', 'one 1', 'task 1', 'task 1', 'two words 1', 'two words 1']);
    expect(stderr).toContain('6 of 6 scored, mean reward 1');
    expect(policy.calls[0]).toMatchObject({
      headers: { authorization: 'Bearer sk-test' },
      body: { model: 'm' },
    });
    expect(new Set(policy.calls.map(({ body }) => body.seed))).toEqual(new Set([7, 8]));
    expect(stdout + stderr).not.toContain('sk-test');
  });

  test('the UI serves those trials', async () => {
    const { executions } = await (await fetch(`${uiUrl}/api/v1/namespaces/default/workflows`)).json();
    expect(executions.filter(({ type }) => type.name === 'trial')).toHaveLength(6);
  });

  test('a replay with a failed trial says why and exits 1, while ls and cancel reach another run', async () => {
    const broken = makeTask({ 'tests/test.sh': 'echo no pytest' });
    const messages = ['No command.', `\`\`\`bash\n${HELLO}\n\`\`\``].map((content) => ({
      role: 'assistant',
      content,
    }));
    const recordings = writeFiles(tempDir(), { 'v1.traj.json': JSON.stringify({ messages }) });
    const { run, command } = await startStuckRun(dataDir, '--label', 'run=stuck');
    try {
      const [failed, listed] = await Promise.all([
        cli(['run', makeTask(), broken, '--replay', join(recordings, 'v1.traj.json')]),
        cli(['ls', '--label', 'run=stuck', '--json']),
      ]);
      expect(failed.code).toBe(1);
      expect(failed.stdout).toMatch(/task +scored +1 +submitted +2\n.*task +failed +- +error: verifier/);
      expect(failed.stderr).toMatch(/gave no reward.*no pytest/);
      expect(jsonLines(listed.stdout)).toMatchObject([{ status: 'running', step: 'agent' }]);

      const { id } = JSON.parse(listed.stdout);
      expect((await cli(['cancel', id])).stdout).toMatch(new RegExp(`^${id} (aborted|is cancelled)`));
      expect(JSON.parse((await run.exited).stdout)).toMatchObject({ id, status: 'aborted', reward: null });
      expect(isAlive(command)).toBe(false);
    } finally {
      await run.stop('SIGINT');
    }
  });

  test('ls filters, doctor reports, and an unknown id is refused', async () => {
    const [listed, doctor, shown] = await Promise.all([
      cli(['ls', '--status', 'failed']),
      cli(['doctor']),
      cli(['show', 'nope']),
    ]);
    expect(listed.stdout).toMatch(/^TRIAL .*\ntask-\S+ +task +failed .*\n$/);
    expect(doctor).toMatchObject({
      code: 0,
      stdout: expect.stringMatching(/ok +Temporal.*ok +sandbox local.*agent timeout/s),
    });
    expect(shown).toMatchObject({ code: 2, stderr: expect.stringContaining('no trial "nope"') });
  });

  test('all used one Temporal server, which the last to leave stops', async () => {
    expect(serverOf(dataDir)).toEqual(server);
    expect(isAlive(server)).toBe(true);
    expect((await ui.stop('SIGINT')).code).toBe(0);
    expectNothingLeft(dataDir);
  });
});

test('Ctrl-C aborts running and queued trials, and leaves no process, slot, sandbox or server', async () => {
  const dataDir = tempDir();
  const { run, command } = await startStuckRun(dataDir, '-k', '3', '--max-concurrent', '1');
  const { code, stdout } = await run.stop('SIGINT');
  expect(code).toBe(130);
  expect(jsonLines(stdout).map(({ status }) => status)).toEqual(['aborted', 'aborted', 'aborted']);
  expect(isAlive(command)).toBe(false);
  expectNothingLeft(dataDir);
});

test('check reports on every task, and fails only for one that cannot be read', async () => {
  const folder = tempDir();
  makeTask({}, join(folder, 'a'));
  makeTask({ 'task.toml': 'environment.tpu = {}' }, join(folder, 'b'));
  const check = () => runCli(['check', folder, '--data-dir', tempDir()]);
  expect(await check()).toMatchObject({
    code: 0,
    stdout: expect.stringMatching(/^ok .*\nwarning .*\n.*environment.tpu/),
  });
  makeTask({ 'instruction.md': null }, join(folder, '0'));
  expect(await check()).toMatchObject({
    code: 1,
    stdout: expect.stringMatching(/^error .*instruction.md is missing.*\nok /),
  });
});

describe('bad input gets one message with its cause and remedy, and starts nothing:', () => {
  const nop = ['--agent', 'nop'];
  const local = ['--sandbox', 'local'];
  const closedEndpoint = async () => {
    const policy = await startPolicy([]);
    policy.close();
    return ['--base-url', policy.url, '--model', 'm'];
  };

  test.concurrent.each([
    ['a missing task', () => [join(tempDir(), 'absent'), ...nop], /no task at .*absent. Give/],
    [
      'a missing file',
      () => [makeTask({ 'tests/test.sh': null }), ...nop],
      /test.sh is missing. A task needs/,
    ],
    [
      'broken TOML',
      () => [makeTask({ 'task.toml': '\n[agent' }), ...nop],
      /task.toml:2:\d+ is not valid TOML.*Correct/,
    ],
    [
      'an unsupported field',
      () => [makeTask({ 'task.toml': 'environment.tpu = {}' }), ...nop],
      /environment.tpu. Remove/,
    ],
    [
      'an unreachable endpoint',
      async () => [makeTask(), ...local, ...(await closedEndpoint())],
      /ECONNREFUSED.*Start the server/,
    ],
    ['no Docker', () => [makeTask(), ...nop], /Cannot reach Docker.*Start Docker/],
    ['an unknown sandbox', () => [makeTask(), ...nop, '--sandbox', 'vm'], /"vm".*docker, .*local/],
    ['no policy', () => [makeTask()], /needs a policy: --base-url/],
    [
      'a missing recording',
      () => [makeTask(), '--replay', join(tempDir(), 'absent')],
      /ENOENT.*Give --replay/,
    ],
    ['a bad count', () => [makeTask(), ...nop, '-k', '0'], /-k must be a whole number above 0; got .?0/],
    [
      'a bad timeout',
      () => [makeTask(), ...nop, '--agent-timeout', '1h'],
      /--agent-timeout must be a number of seconds/,
    ],
    [
      'a flag that would be ignored',
      () => [makeTask(), ...nop, '--sampling', '{}'],
      /--sampling is for an endpoint/,
    ],
  ])('%s', async (_what, args, message) => {
    const dataDir = tempDir();
    const env = { DOCKER_HOST: `unix://${dataDir}/absent.sock` };
    const { code, stdout, stderr } = await runCli(['run', ...(await args()), '--data-dir', dataDir], env);
    expect(stderr).toMatch(/^trialflow: .*\n$/);
    expect(stderr).toMatch(message);
    expect({ code, stdout }).toEqual({ code: 2, stdout: '' });
    expect(listDir(dataDir).filter((name) => name !== 'host.json')).toEqual([]);
  });
});
