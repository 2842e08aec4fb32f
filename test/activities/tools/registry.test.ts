import { describe, expect, test } from '@jest/globals';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { truncate } from '../../../core/truncate';
import { readRegistry } from '../../../activities/tools/registry';
import { runCli } from '../../support/processes';
import { tempDir } from '../../support/tasks';
import { MCP_SERVER, toolsFile } from './support';

const EXAMPLE = join(__dirname, '..', '..', '..', 'examples', 'tools', 'tools.yaml');

describe('a tools file', () => {
  test('is optional', () => {
    expect([...readRegistry(undefined).keys()]).toEqual(['bash', 'view_file', 'edit_file']);
  });

  test.each(['utf8', 'utf16le'] as const)('reads the same with a BOM and CRLF, in %s', (encoding) => {
    const saved = Buffer.from(`\uFEFF${readFileSync(EXAMPLE, 'utf8').replaceAll('\n', '\r\n')}`, encoding);
    expect(readRegistry(toolsFile(saved)).get('search').entry).toEqual(
      readRegistry(EXAMPLE).get('search').entry,
    );
  });

  test.each([
    ['', 'must hold "tools:"'],
    ['tools: []', 'at least one tool'],
    ['tools:\n  - builtin: bash\n builtin: x', 'line 3'],
    ['tools:\n  - builtin:\u00A0bash\n    timeout_sec: 1', 'line 2 has a no-break space'],
    ['#'.repeat(2 ** 20 + 1), 'larger than 1 MiB'],
    [Buffer.from('# caf\xe9', 'latin1'), 'not UTF-8'],
    [['bash'], 'entry 1: needs exactly one of the keys builtin, command'],
    [[{ builtin: 'bash' }, { name: 'bash', module: 'x.ts' }], 'entry 2 (bash): there is already a tool'],
    [[{ name: 'x', module: 'x.ts', repeatible: true }], 'entry 1 (x): Unrecognized key: "repeatible"'],
    [[{ mcp_command: 'node x.js', tools: ['a'] }], 'mcp_command: must be a list'],
  ])('is refused with its name and the cause: %#', (content, cause) => {
    const file = toolsFile(content);
    expect(() => readRegistry(file)).toThrow(file);
    expect(() => readRegistry(file)).toThrow(cause);
  });

  const cli = (command: string, file: string) =>
    runCli([command, '--tools', file, '--sandbox', 'local', '--data-dir', tempDir()]);

  test.concurrent('is loaded by doctor', async () => {
    const { stdout } = await cli('doctor', EXAMPLE);
    expect(stdout).toMatch(/ok +tools +bash, view_file, edit_file, search, check_syntax/);
  });

  test.concurrent.each([
    [{ name: 'x', module: 'x.ts' }, /entry 1 \(x\): the default export of .*x\.ts: parameters: must be/],
    [{ mcp_command: [process.execPath, MCP_SERVER], tools: ['ad'] }, /no tool "ad"; its tools are: add, /],
  ])('with a tool that cannot be used keeps a worker from starting: %#', async (entry, cause) => {
    const file = toolsFile([entry], {
      'x.ts': 'export default { description: "x", parameters: {}, run() {} };',
    });
    expect(await cli('worker', file)).toMatchObject({ code: 2, stderr: expect.stringMatching(cause) });
  });
});

test.each([
  ['left', 3, '[truncated]\n😀d😀'],
  ['right', 3, 'a😀b\n[truncated]'],
  ['middle', 3, 'a😀\n[truncated]\n😀'],
  ['middle', 1, 'a\n[truncated]'],
  ['middle', 7, 'a😀bc😀d😀'],
] as const)('a reply cut on the %s to %i keeps whole characters', (side, length, kept) => {
  expect(truncate('a😀bc😀d😀', length, side)).toBe(kept);
});
