/** Takes one layer of files out of a sandbox, into the spool on its host. */
import { rm, statfs } from 'node:fs/promises';
import type { Layer } from '../../core/checkpoints';
import { sha256 } from '../../core/digest';
import { writeAtomic } from '../../system/files';
import type { Spool } from '../state/spool';
import { SnapshotError } from '../workspace/scripts';
import { estimatedBytes, listOf, pathsToPack, removedPaths } from './changes';
import { TooLargeError, type SandboxFiles, type Survey } from './files';

/** A full disk would fail the trial, and its neighbours. */
const SHARE_OF_FREE_DISK = 1 / 4;

/** Throws a TooLargeError past `maxBytes`, and then leaves nothing in the spool. */
export async function captureLayer(
  files: SandboxFiles,
  { records, listing }: Survey,
  spool: Pick<Spool, 'newName' | 'path'>,
  { maxBytes, endsAt }: { maxBytes: number; endsAt: number },
): Promise<{ layer: Layer; bytes: number }> {
  if (records.length === 0) return { layer: {}, bytes: 0 };
  const written = await files.withOtherNames(
    records.filter(({ isNew }) => isNew),
    listing,
  );
  const [name, removed] = [await spool.newName(), listOf(removedPaths(records))];
  const expected = estimatedBytes(written) + removed.length;
  if (expected > maxBytes) throw new TooLargeError();
  const { bavail, bsize } = await statfs(spool.path(''));
  if (expected > SHARE_OF_FREE_DISK * bavail * bsize)
    throw new SnapshotError("the host's disk has too little room for it");

  const captured: { layer: Layer; bytes: number } = { layer: {}, bytes: removed.length };
  if (written.length > 0) {
    const file = `${name}.tar`;
    const packed = await files
      .pack(pathsToPack(written), spool.path(file), { maxBytes, endsAt })
      .catch(async (error: unknown) => {
        await rm(spool.path(file), { force: true });
        throw error;
      });
    captured.layer.archive = { file, sha256: packed.sha256 };
    captured.bytes += packed.bytes;
  }
  if (removed.length > 0) {
    captured.layer.removed = { file: `${name}.removed`, sha256: sha256(removed) };
    await writeAtomic(spool.path(captured.layer.removed.file), removed);
  }
  return captured;
}
