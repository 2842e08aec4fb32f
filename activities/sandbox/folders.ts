/** For the back ends that keep each sandbox in a folder of its name. */
import { join } from 'node:path';
import { listDir } from '../../system/files';
import { runProgram } from '../../system/programs';
import type { SandboxRef } from './sandbox';
import { bundledScript, sh } from './shell';

export const folderOf = (root: string, { trialId, role }: SandboxRef): string =>
  join(root, `${trialId}@${role}`);

export function listFolders(root: string, trialId?: string): SandboxRef[] {
  const refs = listDir(root).map((name) => {
    const [id = '', role = ''] = name.split('@');
    return { trialId: id, role };
  });
  return refs.filter((ref) => trialId === undefined || ref.trialId === trialId);
}

export async function removeFolder(dir: string): Promise<void> {
  await runProgram([
    'bash',
    '-p',
    '-c',
    bundledScript('sandbox/remove-folder.sh') + sh`remove_folder ${dir}`,
  ]);
}
