/** Each sandbox has a folder on the host, made before its pod and removed after it. So a list is whole without asking the cluster. */
import { existsSync, mkdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { z } from 'zod';
import { readJson, writeOnce } from '../../../system/files';
import { folderOf, listFolders } from '../folders';
import type { SandboxRef } from '../sandbox';

/** Written as the sandbox is handed out. Whether a command can end its process 1 is found before the policy can change the answer. */
const recordSchema = z.object({ version: z.literal(1), uid: z.string(), is_exposed: z.boolean() });
type PodRecord = Omit<z.output<typeof recordSchema>, 'version'>;

export class Records {
  constructor(private readonly root: string) {}

  begin(ref: SandboxRef): void {
    mkdirSync(folderOf(this.root, ref), { recursive: true, mode: 0o700 });
  }

  has(ref: SandboxRef): boolean {
    return existsSync(folderOf(this.root, ref));
  }

  list(): SandboxRef[] {
    return listFolders(this.root);
  }

  keep(ref: SandboxRef, record: PodRecord): void {
    writeOnce(this.fileOf(ref), JSON.stringify({ version: 1, ...record }));
  }

  of(ref: SandboxRef): PodRecord | null {
    return readJson(this.fileOf(ref), recordSchema);
  }

  remove(ref: SandboxRef): void {
    rmSync(folderOf(this.root, ref), { recursive: true, force: true });
  }

  private fileOf(ref: SandboxRef): string {
    return join(folderOf(this.root, ref), 'pod.json');
  }
}
