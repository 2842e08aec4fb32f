/** Takes work from a sandbox to the store, and from there into a new sandbox. See patch.sh. */
import type { PatchRef } from '../../store/work';
import type { Scripts } from './scripts';
import { Transfer, type Shelf } from './transfer';

export const MAX_PATCH_MIB = 256;

/** Stores the binary patch that turns tree `base` into `tree`. */
export async function savePatch(
  scripts: Scripts,
  shelf: Shelf,
  { file, base, tree }: Pick<PatchRef, 'file' | 'base' | 'tree'>,
  maxMib = MAX_PATCH_MIB,
): Promise<PatchRef> {
  const transfer = new Transfer(scripts, shelf);
  const args = [base, tree, String(maxMib)];
  const out = base === tree ? null : await scripts.run(`patch ${args.join(' ')}`, 'patch', 'patch', ...args);
  const before = out === null ? undefined : await transfer.save(`${file}.before`, `${out}.before`, maxMib);
  const patch = out === null ? undefined : await transfer.save(file, out, maxMib);
  return { ...(patch ?? (await transfer.put(file, Buffer.alloc(0)))), base, tree, before };
}

/**
 * Puts stored work over a workspace whose baseline is `start`, as `owner` would have.
 * That need not be the tree that the work began from: each file that the work changed becomes what it was at its end.
 */
export async function applyWork(
  scripts: Scripts,
  shelf: Shelf,
  work: PatchRef,
  { start, owner }: { start: string; owner: string },
): Promise<void> {
  const transfer = new Transfer(scripts, shelf);
  const { base, tree, before, rest } = work;
  if (rest?.removed) await scripts.run('remove', 'rest', 'remove', await transfer.load(rest.removed));
  const whole = before && start !== base ? await transfer.load(before) : '';
  await scripts.run('apply', 'patch', 'apply', start, base, tree, await transfer.load(work), whole, owner);
  if (rest?.archive) await scripts.run('unpack', 'rest', 'unpack', await transfer.load(rest.archive));
}
