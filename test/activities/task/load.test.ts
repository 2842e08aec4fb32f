import { describe, expect, test } from '@jest/globals';
import { join } from 'node:path';
import { findTaskDirs } from '../../../activities/task/find';
import { loadTask } from '../../../activities/task/task';
import { InputError } from '../../../core/errors';
import { makeTask, tempDir, writeFiles } from '../../support/tasks';

const load = (files) => loadTask(makeTask(files));

describe('loading a task', () => {
  test("an empty task.toml gets Harbor's defaults", () => {
    expect(load({ 'task.toml': '' })).toMatchObject({
      timeouts: { build_sec: 600, agent_sec: undefined, verifier_sec: 600 },
      environment: { hasDockerfile: true, network: true, env: {} },
      unsupported: [],
    });
  });

  test('old spellings, quoted numbers and unknown keys are read as Harbor reads them', () => {
    const toml = `invented = 1
      agent = { timeout_sec = "90", user = 1000 }
      verifier = { timeout_sec = 12.5, user = "root" }
      environment = { memory = "2G", storage = "512m", allow_internet = false, workdir = "/w", docker_image = "i", cpus = 2 }`;
    expect(load({ 'task.toml': toml })).toMatchObject({
      timeouts: { agent_sec: 90, verifier_sec: 12.5 },
      agent: { user: '1000' },
      verifier: { user: 'root' },
      environment: { memoryMb: 2048, storageMb: 512, network: false, workdir: '/w', image: 'i', cpus: 2 },
    });
  });

  test('an allowlist is normalised, binds the phases that set no mode, and allows nothing if empty', () => {
    const list = 'network_mode = "allowlist", allowed_hosts = [" B.test. ", "*.a.test", "b.test", "::1"]';
    const hosts = ['*.a.test', '::1', 'b.test'];
    expect(load({ 'task.toml': `environment = { ${list} }` })).toMatchObject({
      environment: { network: hosts, switchesNetwork: false, hasAllowlist: true },
      agent: { network: hosts },
      verifier: { network: hosts },
    });
    expect(load({ 'task.toml': `verifier = { environment_mode = "separate", ${list} }` })).toMatchObject({
      environment: { network: true, switchesNetwork: false, hasAllowlist: false },
      verifier: { network: hosts, environment: { network: true, switchesNetwork: true, hasAllowlist: true } },
    });
    expect(load({ 'task.toml': 'environment.network_mode = "allowlist"' }).environment).toMatchObject({
      network: false,
      hasAllowlist: false,
    });
  });

  test('leading canary lines are kept from the policy', () => {
    const instruction = '<!-- harbor-canary GUID 1 -->\n# CANARY 2\n\nFeed the canary.\n# canary\n';
    expect(load({ 'instruction.md': instruction }).instruction).toBe('Feed the canary.\n# canary\n');
  });

  test.each(['utf8', 'utf16le'] as const)('%s with a byte order mark and CRLF is read', (encoding) => {
    const saved = (text) => Buffer.from(`\ufeff${text.replaceAll('\n', '\r\n')}`, encoding);
    expect(
      load({ 'task.toml': saved('[agent]\ntimeout_sec = 5\n'), 'instruction.md': saved('# canary\né\nb\n') }),
    ).toMatchObject({ instruction: 'é\nb\n', timeouts: { agent_sec: 5 } });
  });

  test.each([
    [{ 'task.toml': null }, 'task.toml is missing'],
    [{ 'instruction.md': null }, 'instruction.md is missing'],
    [{ 'tests/test.sh': null }, 'test.sh is missing'],
    [{ 'instruction.md': null, 'instruction.md/x': '' }, /Cannot read .*instruction\.md/],
    [{ 'task.toml': '[agent]\n\ntimeout_sec = = 5\n' }, /task\.toml:3:\d+ is not valid TOML/],
    [{ 'task.toml': 'agent.timeout_sec = -1' }, 'task.toml: agent.timeout_sec'],
    [{ 'task.toml': 'agent.timeout_sec = nan' }, 'task.toml: agent.timeout_sec'],
    [{ 'task.toml': 'environment.memory = "lots"' }, 'environment.memory: must be a number with G'],
    [{ 'task.toml': 'environment = { memory = "1G", memory_mb = 5 }' }, 'memory_mb is 5'],
    [{ 'task.toml': 'environment.workdir = "app"' }, 'environment.workdir: must be an absolute path'],
    [{ 'instruction.md': Buffer.from('a\ncafé', 'latin1') }, 'instruction.md:2 is not UTF-8'],
    [{ 'task.toml': 'version =\u00A0"1"' }, 'it has a no-break space'],
    [{ 'task.toml': 'steps = [{ name = ".." }]' }, 'steps.0.name: must be the name of a folder'],
    [{ 'task.toml': 'steps = [{ name = "a" }, { name = "A" }]' }, 'steps: must have different names'],
    [{ 'task.toml': 'steps = [{ name = "a" }]' }, 'steps/a/instruction.md is missing'],
    [{ 'task.toml': 'artifacts = ["/a/../b"]' }, 'artifacts.0.source: must not hold ".."'],
    [{ 'task.toml': 'verifier = { environment_mode = "shared", environment = {} }' }, 'keep one of them'],
    [{ 'task.toml': 'environment.mcp_servers = [{ name = "a" }]' }, 'mcp_servers.0.url'],
    ...[
      'https://a.test',
      'a.test:80',
      'a.test/b',
      '*',
      'a*.test',
      '*.192.0.2.1',
      '192.0.2.0/33',
      'a b',
      '',
    ].map((entry) => [
      { 'task.toml': `agent = { network_mode = "allowlist", allowed_hosts = ["${entry}"] }` },
      'agent.allowed_hosts.0: must be a name such as',
    ]),
    [{ 'tests/test.sh': '#!/bin/sh\rls\r' }, 'test.sh:1 ends with a bare carriage return'],
    [{ 'task.toml': 'verifier.env = { "A B" = "c" }' }, 'A B: is not a variable name'],
  ])('%j is refused with %s', (files, message) => {
    expect(() => load(files)).toThrow(InputError);
    expect(() => load(files)).toThrow(message);
  });
});

describe('finding tasks', () => {
  test('a folder stands for the tasks in it, in order, a damaged one included', () => {
    const dir = writeFiles(tempDir(), { 'notes/README.md': '', 'file.txt': '' });
    const [second, first] = [makeTask({}, join(dir, 'b')), makeTask({ 'task.toml': null }, join(dir, 'a'))];
    expect(findTaskDirs(dir)).toEqual([first, second]);
    expect(findTaskDirs(second)).toEqual([second]);
  });

  test('a path without tasks is named', () => {
    const dir = tempDir();
    expect(() => findTaskDirs(dir)).toThrow(`${dir} has no task.toml`);
    expect(() => findTaskDirs(join(dir, 'typo'))).toThrow(`There is no task at ${join(dir, 'typo')}`);
  });
});
