/** Random edit histories on real git. FC_RUNS=500 makes a long run of it. */
import * as fs from 'node:fs';
import { describe, expect, test } from '@jest/globals';
import fc from 'fast-check';
import { applyWork, savePatch } from '../../../activities/workspace/patches';
import { decodePath } from '../../../activities/workspace/paths';
import { Planner } from '../../../activities/workspace/plan';
import { Scripts } from '../../../activities/workspace/scripts';
import { MAX_FILE_BYTES, Workspace } from '../../../activities/workspace/workspace';
import { sha256 } from '../../../core/digest';
import { parseTrialRequest } from '../../../core/request-checks';
import { DirectoryStore } from '../../../store/directory';
import { tempDir } from '../../support/tasks';
import { unique, useHost } from '../sandbox/harness';

const RUNS = Number(process.env.FC_RUNS ?? 10);

// Paths are kept as Latin-1 strings, one character for each byte.
const bytesOf = (path: string) => Buffer.from(path, 'latin1');
const anyName = fc
  .oneof(
    fc.uint8Array({ min: 1, minLength: 1, maxLength: 6 }).map((bytes) => Buffer.from(bytes)),
    fc.string({ unit: 'grapheme', minLength: 1, maxLength: 3 }).map((text) => Buffer.from(text)),
    fc
      .constantFrom(':!x', ' a ', '"', '*', '-rf', 'a\nb', '\\', '.gitattributes', 'git~1', 'a -> b')
      .map((text) => Buffer.from(text)),
  )
  .map((bytes) => bytes.toString('latin1'))
  .filter((name) => !/[/\0]|^\.(\.|git|gitignore|gitmodules)?$/i.test(name));
const anyContent = fc.oneof(
  fc.uint8Array({ maxLength: 40 }).map((bytes) => Buffer.from(bytes).toString('latin1')),
  fc
    .array(fc.constantFrom('a', '\r\n', '\n', '\xe9', ' ', '* text=auto\n', '--- a\n'))
    .map((parts) => parts.join('')),
);
const anyEdit = fc.record({
  path: fc.array(fc.nat(3), { minLength: 1, maxLength: 2 }),
  kind: fc.constantFrom('file', 'file', 'executable', 'link', 'chmod', 'remove'),
  content: anyContent,
});
const anyHistory = fc.record({
  names: fc.uniqueArray(anyName, { minLength: 4, maxLength: 4 }),
  start: fc.array(anyEdit, { minLength: 2, maxLength: 6 }),
  turns: fc.array(fc.oneof(fc.constant([]), fc.array(anyEdit, { minLength: 1, maxLength: 3 })), {
    minLength: 4,
    maxLength: 7,
  }),
  rule: fc.constantFrom('strict', 'net'),
});

function edit(root: string, names: string[], { path, kind, content }) {
  const stat = (at: Buffer) => fs.lstatSync(at, { throwIfNoEntry: false });
  const parent = bytesOf([root, ...path.slice(0, -1).map((n) => names[n])].join('/'));
  if (!stat(parent)?.isDirectory()) {
    if (stat(parent)) fs.unlinkSync(parent);
    fs.mkdirSync(parent);
  }
  const at = Buffer.concat([parent, bytesOf(`/${names[path.at(-1)]}`)]);
  if (kind === 'chmod') return stat(at)?.isFile() && fs.chmodSync(at, stat(at).mode ^ 0o111);
  if (stat(at)?.isDirectory()) fs.rmSync(at, { recursive: true });
  else if (stat(at)) fs.unlinkSync(at);
  if (kind === 'link') fs.symlinkSync(bytesOf(`to${content.replaceAll('\0', '')}`), at);
  else if (kind !== 'remove')
    fs.writeFileSync(at, bytesOf(content), { mode: kind === 'file' ? 0o644 : 0o755 });
}

/** Each file's kind and bytes, read without git. */
function filesIn(root: string, prefix = ''): [string, string][] {
  return fs.readdirSync(bytesOf(`${root}/${prefix}`), 'latin1').flatMap((name): [string, string][] => {
    const at = bytesOf(`${root}/${prefix}${name}`);
    const stat = fs.lstatSync(at);
    if (stat.isDirectory()) return filesIn(root, `${prefix}${name}/`);
    const value = stat.isSymbolicLink()
      ? `link ${fs.readlinkSync(at, 'latin1')}`
      : `${stat.mode & 0o100} ${fs.readFileSync(at, 'latin1')}`;
    return [[prefix + name, value]];
  });
}
const stateOf = (root: string) => new Map(filesIn(root));
const changes = (a, b) =>
  [...new Set([...a.keys(), ...b.keys()])].filter((path) => a.get(path) !== b.get(path));

describe('a counterfactual', () => {
  const host = useHost('local');

  async function inWorkspace(names, start, use) {
    const spec = host.spec();
    const sandbox = await host.create(spec);
    const secret = unique();
    const caller = {
      deadlineAt: Infinity,
      assertCurrent() {},
      commandId: (label) => sha256(secret + label).slice(0, 24),
    };
    for (const step of start) edit(sandbox.paths.workdir, names, step);
    return use(new Workspace(new Scripts(sandbox, caller)), sandbox.paths.workdir).finally(() =>
      host.provider.destroy(spec),
    );
  }

  test(
    "is the final files with just its block's paths put back",
    async () => {
      let judged = 0;
      const check = ({ names, start, turns, rule }) =>
        inWorkspace(names, start, async (workspace, root) => {
          const snapshots = [{ step: -1, ...(await workspace.baseline()) }];
          const states = [stateOf(root)];
          for (const [step, edits] of turns.entries()) {
            for (const one of edits) edit(root, names, one);
            snapshots.push({ step, ...(await workspace.afterTurn(step, snapshots.at(-1).tree, Infinity)) });
            states.push(stateOf(root));
            const changed = changes(states[step], states[step + 1]).map((path) => decodePath(bytesOf(path)));
            expect(snapshots.at(-1).changed.toSorted()).toEqual(changed.toSorted());
          }

          const base = snapshots[0].tree;
          expect((await workspace.final(base, MAX_FILE_BYTES)).tree).toBe(snapshots.at(-1).tree);
          const forCredit = workspace.on({ forCredit: true });
          const spec = parseTrialRequest(
            { task: 't', agent: { name: 'nop' }, credit: { rule, blocks: 'all' } },
            {},
          );
          const plan = await new Planner(forCredit, base, spec).plan(spec.credit, 'key', [snapshots]);
          for (const { idx, without } of plan.counterfactuals) {
            const { start_step, paths } = plan.blocks[idx];
            const inBlock = ([path]) => paths.includes(decodePath(bytesOf(path)));
            const expected = new Map([
              ...[...states.at(-1)].filter((file) => !inBlock(file)),
              ...[...states[start_step]].filter(inBlock),
            ]);
            // No tree can hold a file and a folder of one name.
            const clashes = [...expected.keys()].some(
              (path) => path.includes('/') && expected.has(path.split('/')[0]),
            );
            expect('unavailable' in without).toBe(clashes);
            if (clashes) continue;
            const shelf = { store: new DirectoryStore(tempDir()), trialId: 't' };
            const patch = await savePatch(forCredit.scripts, shelf, {
              file: 'patch',
              base,
              tree: without.tree,
            });
            await inWorkspace(names, start, async (fresh, freshRoot) => {
              // Every other new sandbox starts with a file that the first lacked.
              if (judged % 2) fs.writeFileSync(`${freshRoot}/start.log`, '');
              await applyWork(fresh.scripts, shelf, patch, {
                start: (await fresh.baseline()).tree,
                owner: '',
              });
              if (judged % 2) fs.unlinkSync(`${freshRoot}/start.log`);
              expect(stateOf(freshRoot)).toEqual(expected);
            });
            judged++;
          }
        });
      // The short run is the same every time, so that it cannot be a flake.
      await fc.assert(fc.asyncProperty(anyHistory, check), {
        numRuns: RUNS,
        seed: process.env.FC_RUNS ? undefined : 1,
        endOnFailure: true,
      });
      expect(judged).toBeGreaterThan(RUNS / 2);
    },
    12_000 * RUNS,
  );
});
