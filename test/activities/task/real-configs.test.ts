import { expect } from '@jest/globals';
import { readdirSync, readFileSync } from 'node:fs';
import { unsupportedFields } from '../../../activities/task/config';
import { readTaskConfig } from '../../../activities/task/read';
import { messageOf } from '../../../core/errors';
import { needsShared, sharedPath } from '../../support/skip';

const { test } = needsShared('task-tomls');
const read = (name) => readTaskConfig(sharedPath('task-tomls', name));

test('real task.toml files load or are refused as Harbor would', () => {
  const rows = readFileSync(sharedPath('task-tomls/SOURCES.md'), 'utf8').matchAll(
    /^\| (\S+\.toml) .*\| ([^|]+) \|$/gm,
  );
  const expected = [...rows].map(([, name, verdict]) => {
    const cause = verdict.includes('TOML') ? 'is not valid TOML' : 'task.name: must have the form org/name';
    return [name, verdict === 'loads' ? verdict : expect.stringContaining(cause)];
  });
  const outcome = (name) => {
    try {
      read(name);
      return 'loads';
    } catch (error) {
      return messageOf(error);
    }
  };
  const names = readdirSync(sharedPath('task-tomls')).filter((name) => name.endsWith('.toml'));
  expect(Object.fromEntries(names.map((name) => [name, outcome(name)]))).toEqual(
    Object.fromEntries(expected),
  );
});

test('real tasks are refused for what they need, and for nothing else', () => {
  const needs = {
    'harbor-hello-world': [],
    'harbor-hello-user': [],
    'harbor-allow-internet-false': [],
    'tb2-regex-log': [],
    'harbor-hello-cuda': [],
    'harbor-sidecar-artifacts': [],
    'harbor-windows': ['environment.os = "windows"'],
    'harbor-net-allowlist': [],
  };
  for (const [name, fields] of Object.entries(needs))
    expect([name, unsupportedFields(read(`${name}.toml`))]).toEqual([name, fields]);
});
