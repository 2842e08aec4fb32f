import { describe, expect, test } from '@jest/globals';
import { existsSync, readFileSync } from 'node:fs';
import { machine, type } from 'node:os';
import { join } from 'node:path';
import { CommandTimeoutError, LocalEnvironment } from '../../../activities/sandbox/local/environment';
import { tempDir, writeFiles } from '../../support/tasks';
import { awaitFile, outputOf, restoringEnv, until, useHost } from './harness';

restoringEnv();

describe('LocalEnvironment', () => {
  const output = async (config, command, options?) =>
    (await new LocalEnvironment(config).execute(command, options)).output;

  test('has defaults, and refuses a bad config by name', async () => {
    expect(new LocalEnvironment().config).toEqual({ cwd: '', env: {}, timeout: 30 });
    expect(() => new LocalEnvironment({ timeout: -1 })).toThrow('timeout');
    expect(() => new LocalEnvironment({ cdw: '/' } as object)).toThrow('cdw');
    await expect(output({}, 'true', { timeout: NaN })).rejects.toThrow('Invalid timeout');
  });

  test('returns the merged output and the exit code of a real shell', async () => {
    const command = String.raw`echo $(echo a) | tr a b; echo c >&2; printf '\xff'; exit 3`;
    expect(await new LocalEnvironment().execute(command)).toEqual({ output: 'b\nc\n\ufffd', returncode: 3 });
  });

  test('gives each command a fresh shell', async () => {
    const local = new LocalEnvironment();
    await local.execute('export LEFT=over');
    expect((await local.execute('echo "${LEFT-unset}"')).output).toBe('unset\n');
  });

  test('takes the folder from the call, else the config, else the process', async () => {
    const [called, configured] = [tempDir(), tempDir()];
    expect(await output({ cwd: configured }, 'pwd', { cwd: called })).toBe(`${called}\n`);
    expect(await output({ cwd: configured }, 'pwd', { cwd: '' })).toBe(`${configured}\n`);
    expect(await output({}, 'pwd')).toBe(`${process.cwd()}\n`);
  });

  test("lays the config's variables over the host's", async () => {
    Object.assign(process.env, { HOST_ONLY: 'host', BOTH: 'host' });
    expect(await output({ env: { BOTH: 'config' } }, 'echo $HOST_ONLY $BOTH')).toBe('host config\n');
  });

  test('ends a timeout in a typed error with the partial output', async () => {
    const error = await output({ timeout: 600 }, 'echo partial; sleep 600', { timeout: 1 }).catch((e) => e);
    expect(error).toBeInstanceOf(CommandTimeoutError);
    expect(error).toMatchObject({ output: 'partial\n', timeout: 1, command: 'echo partial; sleep 600' });
  });

  test("applies the config's timeout unless the call has its own", async () => {
    await expect(output({ timeout: 0.05 }, 'sleep 600')).rejects.toThrow(CommandTimeoutError);
    expect(await output({ timeout: 0.05 }, 'sleep 0.2; echo done', { timeout: 60 })).toBe('done\n');
  });

  test('lets a background child write on after the command has returned', async () => {
    const cwd = tempDir();
    const child = `${awaitFile('go')}; head -c 3000000 /dev/zero; echo $? >code; mv code status`;
    expect(await output({ cwd }, `{ ${child}; } &`)).toBe('');
    writeFiles(cwd, { go: '' });
    await until(() => existsSync(join(cwd, 'status')));
    expect(readFileSync(join(cwd, 'status'), 'utf8')).toBe('0\n');
  });

  test('offers template variables from the config, uname, the environment and the caller', () => {
    process.env.HOST_ONLY = 'host';
    expect(new LocalEnvironment({ cwd: '/srv' }).getTemplateVars({ timeout: 1 })).toMatchObject({
      cwd: '/srv',
      system: type(),
      machine: machine(),
      HOST_ONLY: 'host',
      timeout: 1,
    });
  });
});

describe('the local sandbox', () => {
  const host = useHost('local');

  test("has a private copy of the task's environment, and names its folders in variables", async () => {
    const spec = host.spec({ 'environment/Dockerfile': 'FROM x', 'environment/data': 'original' });
    const sandbox = await host.create(spec);
    const { tests, solution, logs } = sandbox.paths;
    const script =
      'ls; echo changed >data; echo $TRIALFLOW_TESTS_DIR $TRIALFLOW_SOLUTION_DIR $TRIALFLOW_LOGS_DIR';
    expect(await outputOf(sandbox, script)).toBe(`data\n${tests} ${solution} ${logs}\n`);
    expect(readFileSync(join(spec.task.environment.dir, 'data'), 'utf8')).toBe('original');
  });

  test("keeps the operator's keys from commands", async () => {
    Object.assign(process.env, { EXAMPLE_API_KEY: 'hidden', HARMLESS: 'shown' });
    expect(await outputOf(await host.create(), 'echo "$EXAMPLE_API_KEY|$HARMLESS"')).toBe('|shown\n');
  });

  test('says what it cannot give', () => {
    const toml = '[agent]\nuser = "a"\n[environment]\nallow_internet = false\nmemory_mb = 64';
    expect(host.provider.gaps(host.spec({ 'task.toml': toml }).task)).toEqual({
      refused: ['agent.user', 'environment.network_mode = "no-network"'],
      ignored: ['environment.memory_mb'],
    });
  });
});
