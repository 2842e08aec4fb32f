import { describe, expect, test } from '@jest/globals';
import { dirname } from 'node:path';
import { createProvider } from '../../../activities/sandbox/providers';
import { assertRunnable, obstacles } from '../../../activities/sandbox/runnable';
import { taskDirIn, TaskNotFoundError } from '../../../activities/task/find';
import { resolveEnv } from '../../../activities/task/host-env';
import { loadTask } from '../../../activities/task/task';
import { makeTask, tempDir } from '../../support/tasks';

const venue = (sandbox = 'docker') => ({
  sandbox,
  provider: createProvider(sandbox, { hostId: 'test', dataDir: tempDir(), pidsLimit: 1 }),
  allowEnv: [],
});
const obstaclesOf = (files, agent = 'bash', sandbox?) =>
  obstacles(loadTask(makeTask(files)), { agent: { name: agent }, guards: {} }, venue(sandbox));

const STEPS = { 'steps/a/instruction.md': '', 'steps/b/instruction.md': '' };

describe('whether a task can run', () => {
  test('fields that ask for nothing are no obstacle', () => {
    const toml = `artifacts = []
      agent.network_mode = "public"
      verifier.environment_mode = "shared"
      environment = { gpus = 0, mcp_servers = [], os = "Linux" }`;
    expect(obstaclesOf({ 'task.toml': toml }, 'oracle')).toEqual([]);
  });

  test.each([
    ['environment.os', '"windows"'],
    ['environment.tpu', '{}'],
    ['environment.allowed_hosts', '["example.com"]'],
    ['verifier.environment.allowed_hosts', '["example.com"]'],
  ])('%s is refused by name', (field, value) => {
    const task = loadTask(makeTask({ 'task.toml': `${field} = ${value}` }));
    expect(() => assertRunnable(task, { agent: { name: 'bash' }, guards: {} }, venue())).toThrow(
      `${task.dir}: trialflow does not support ${field}`,
    );
  });

  test.each([
    [{ 'environment/docker-compose.yaml': '' }, 'bash', 'local', 'environment/docker-compose.yaml'],
    ...['local', 'bubblewrap', 'apptainer'].map((sandbox) => [
      { 'task.toml': 'environment = { network_mode = "allowlist", allowed_hosts = ["a.test"] }' },
      'bash',
      sandbox,
      `The ${sandbox} sandbox does not support network_mode = "allowlist"`,
    ]),
    [{ 'task.toml': 'environment.gpus = 1' }, 'bash', 'local', 'environment.gpus'],
    [{ 'task.toml': 'artifacts = ["/out"]' }, 'bash', 'local', 'does not support artifacts'],
    [{ 'task.toml': 'verifier.environment = {}' }, 'bash', 'local', '"separate"'],
    [{ 'task.toml': 'agent.network_mode = "no-network"' }, 'bash', 'local', 'agent.network_mode'],
    [
      { ...STEPS, 'task.toml': 'steps = [{ name = "a" }, { name = "b", agent.user = "u" }]' },
      'bash',
      'local',
      'agent.user',
    ],
    [
      {
        ...STEPS,
        'task.toml': 'steps = [{ name = "a" }, { name = "b", verifier.allowed_hosts = ["a.test"] }]',
      },
      'bash',
      'docker',
      'steps.1.verifier.allowed_hosts without steps.1.verifier.network_mode = "allowlist"',
    ],
    [
      { 'task.toml': 'artifacts = [{ source = "/a", service = "db" }]' },
      'bash',
      'docker',
      'the service "db"',
    ],
    [
      { 'solution/solve.sh': Buffer.from('\ufeffls', 'utf16le') },
      'oracle',
      'docker',
      'solve.sh:1 is not UTF-8',
    ],
    [{ 'environment/Dockerfile': null }, 'bash', 'docker', 'neither environment/Dockerfile'],
    [{ 'task.toml': 'agent.user = "a"' }, 'bash', 'local', 'local sandbox does not support agent.user'],
    [{ 'solution/solve.sh': null }, 'oracle', 'docker', 'solution/solve.sh'],
    [{ 'task.toml': 'verifier.env.A = "${HOME}"' }, 'bash', 'docker', '--allow-env HOME'],
    [{ 'task.toml': 'solution.env.A = "${HOME}"' }, 'oracle', 'docker', '--allow-env HOME'],
  ])('%j stops %s on %s', (files, agent, sandbox, named) => {
    expect(obstaclesOf(files, agent, sandbox)).toEqual([expect.stringContaining(named)]);
  });

  test('several steps cannot be verified from one patch', () => {
    const task = loadTask(makeTask({ ...STEPS, 'task.toml': 'steps = [{ name = "a" }, { name = "b" }]' }));
    const wanted = { agent: { name: 'nop' }, guards: {}, verify: 'fresh' };
    expect(() => assertRunnable(task, wanted, venue())).toThrow('cannot be verified "fresh"');
  });

  test("several steps cannot have git's future pruned", () => {
    const task = loadTask(makeTask({ ...STEPS, 'task.toml': 'steps = [{ name = "a" }, { name = "b" }]' }));
    const wanted = { agent: { name: 'nop' }, guards: { prune_git_future: true } };
    expect(() => assertRunnable(task, wanted, venue())).toThrow('cannot be pruned');
  });

  test('what only the oracle needs stops no other agent', () => {
    expect(obstaclesOf({ 'solution/solve.sh': null, 'task.toml': 'solution.env.A = "${HOME}"' })).toEqual([]);
  });

  test('a name is looked up in the tasks directory', () => {
    const dir = makeTask();
    expect(taskDirIn(dirname(dir), 'task')).toBe(dir);
    expect(() => taskDirIn(dirname(dir), 'typo')).toThrow(TaskNotFoundError);
    expect(() => taskDirIn(undefined, 'task')).toThrow('--tasks-dir');
  });
});

describe('${VAR}', () => {
  const resolve = (value) =>
    resolveEnv({ A: value }, ['OPEN', 'UNSET'], { OPEN: 'open', SECRET: 'secret' }).A;

  test.each([
    ['${OPEN}', 'open'],
    ['${OPEN:-fallback}', 'open'],
    ['${UNSET:-fallback}', 'fallback'],
    ['${UNSET:-}', ''],
    ['${SECRET:-fallback}', 'fallback'],
    ['in ${OPEN} text', 'in ${OPEN} text'],
    ['$OPEN', '$OPEN'],
  ])('%s becomes %j', (value, expected) => {
    expect(resolve(value)).toBe(expected);
  });

  test('a variable that is not allowed, or not set, is refused with the remedy', () => {
    expect(() => resolve('${SECRET}')).toThrow('--allow-env SECRET');
    expect(() => resolve('${UNSET}')).toThrow('UNSET, which is not set');
  });
});
