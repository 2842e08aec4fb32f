/** The patch of a trial's work. Work that is too large for one gives up, step by step, what is least likely to be its point. */
import { posix } from 'node:path';
import { FILE } from '../../store/store';
import type { PatchRef } from '../../store/work';
import { MAX_PATCH_MIB, savePatch } from './patches';
import { SnapshotError, SnapshotTimeout } from './scripts';
import type { Shelf } from './transfer';
import { MAX_FILE_BYTES, type Workspace } from './workspace';

const SMALL_FILE_BYTES = 2 ** 20;
/** More new files than this in one place are taken for an installed package or a build. */
const CROWD = 50;

export interface FinalPatch {
  patch: PatchRef;
  /** Changed paths that it does not hold. */
  omitted: string[];
}

function crowded(paths: string[]): string[] {
  const placeOf = (path: string): string => posix.dirname(path).split('/', 2).join('/');
  const counts = new Map<string, number>();
  for (const place of paths.map(placeOf)) counts.set(place, (counts.get(place) ?? 0) + 1);
  return paths.filter((path) => (counts.get(placeOf(path)) ?? 0) > CROWD);
}

/** For `.catch`. A time-out would only come again. */
const orElse =
  (next: () => Promise<FinalPatch>) =>
  (error: unknown): Promise<FinalPatch> => {
    if (!(error instanceof SnapshotError) || error instanceof SnapshotTimeout) throw error;
    return next();
  };

/** With `carriesRest`, what the patch leaves out is graded all the same. */
export async function saveFinalPatch(
  workspace: Workspace,
  shelf: Shelf,
  base: string,
  { memoryMb, carriesRest }: { memoryMb: number | undefined; carriesRest: boolean },
): Promise<FinalPatch> {
  // To apply a patch, git holds it and two copies of a file in the sandbox's memory.
  const memoryMib = memoryMb || Infinity;
  const fileBytes = Math.min(MAX_FILE_BYTES, Math.ceil(memoryMib / 8) * 2 ** 20);
  const fitMib = Math.min(MAX_PATCH_MIB, Math.ceil(memoryMib / 4));
  const save = async (tree: string, omitted: string[], maxMib = fitMib): Promise<FinalPatch> => ({
    patch: await savePatch(workspace.scripts, shelf, { file: FILE.finalPatch, base, tree }, maxMib),
    omitted,
  });

  const ofSmallFiles = async (): Promise<FinalPatch> => {
    const { tree, changed, omitted } = await workspace.final(base, SMALL_FILE_BYTES, true);
    const withoutCrowds = async (): Promise<FinalPatch> => {
      const left = crowded(await workspace.addedPaths(base, tree));
      return save(await workspace.revert(tree, base, left, 'without crowds'), [...omitted, ...left]);
    };
    const lastResort = (): Promise<FinalPatch> =>
      carriesRest ? save(base, [...omitted, ...changed]) : save(tree, omitted, MAX_PATCH_MIB);
    return save(tree, omitted).catch(orElse(withoutCrowds)).catch(orElse(lastResort));
  };
  return workspace
    .final(base, fileBytes)
    .then(({ tree, omitted }) => save(tree, omitted))
    .catch(orElse(ofSmallFiles));
}
