/** Takes one layer of files out of a sandbox, into the spool on its host. */
import { rm, statfs } from 'node:fs/promises';
import type { Layer } from '../../core/checkpoints';
import { sha256 } from '../../core/digest';
import { writeAtomic } from '../../system/files';
import type { Spool } from '../state/spool';
import { SnapshotError } from '../workspace/scripts';
import { listOf } from '../workspace/paths';
import { estimatedBytes, pathsToPack, removedPaths } from './changes';
import { TooLargeError, type SandboxFiles, type Survey } from './files';

/** A full disk would fail the trial, and its neighbours. */
const SHARE_OF_FREE_DISK = 1 / 4;
/** trialflow makes these folders. */
const EVERY_SANDBOX = /^\.\/logs(\/(agent|verifier|artifacts))?$/;

type Place = Pick<Spool, 'newName' | 'path'>;

interface Limits {
  maxBytes: number;
  endsAt: number;
}

interface Captured {
  layer: Layer;
  bytes: number;
}

async function spooled(spool: Place, file: string, bytes: Buffer): Promise<NonNullable<Layer['names']>> {
  await writeAtomic(spool.path(file), bytes);
  return { file, sha256: sha256(bytes) };
}

/** Throws a TooLargeError past `maxBytes`, and then leaves nothing in the spool. */
export async function captureLayer(
  files: SandboxFiles,
  { records, listing }: Survey,
  spool: Place,
  { maxBytes, endsAt }: Limits,
): Promise<Captured> {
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

  const captured: Captured = { layer: {}, bytes: removed.length };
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
  if (removed.length > 0) captured.layer.removed = await spooled(spool, `${name}.removed`, removed);
  return captured;
}

/** The first layer: what the sandbox's set-up wrote, which need not be the same twice. Its services' own files are left to them. */
export async function captureStart(
  files: SandboxFiles,
  survey: Survey,
  spool: Place,
  limits: Limits,
): Promise<Captured> {
  const services = survey.processes.services();
  const records = survey.records.filter(
    (record) => !services.own(record) && !EVERY_SANDBOX.test(record.path),
  );
  const { layer, bytes } = await captureLayer(files, { ...survey, records }, spool, limits);
  if (records.length === 0) return { layer, bytes };
  const folders = records.flatMap(({ type, path }) => (type === 'd' ? path : []));
  const names = await files.namesIn(['.', ...folders], survey.listing);
  return {
    layer: { ...layer, names: await spooled(spool, `${await spool.newName()}.names`, names) },
    bytes: bytes + names.length,
  };
}
