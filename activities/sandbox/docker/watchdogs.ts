import { spawn } from 'node:child_process';
import { existsSync, mkdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { writeOnce } from '../../../system/files';
import { folderOf, listFolders } from '../folders';
import type { SandboxRef, SandboxSpec } from '../sandbox';
import { bundledScript, quote, sh } from '../shell';
import { clientEnv } from './client';
import { having } from './labels';

/**
 * Ends the sandboxes that cannot end themselves: sidecars, networks and volumes, and an ENTRYPOINT that may never start the keeper.
 * Each has a folder, made before anything else and removed after it, and a shell that outlives the worker.
 */
export class Watchdogs {
  constructor(private readonly root: string) {}

  dirOf(ref: SandboxRef): string {
    return folderOf(this.root, ref);
  }

  has(ref: SandboxRef): boolean {
    return existsSync(this.dirOf(ref));
  }

  list(): SandboxRef[] {
    return listFolders(this.root);
  }

  /** A crash in here may leave two shells, which is harmless, but never none. */
  start(spec: SandboxSpec, labels: Record<string, string>): void {
    const dir = this.dirOf(spec);
    if (existsSync(join(dir, 'watched'))) return;
    mkdirSync(dir, { recursive: true, mode: 0o700 });
    const filters = having(labels)
      .label.map((label) => `--filter label=${quote(label)}`)
      .join(' ');
    const script =
      bundledScript('sandbox/process-tree.sh') +
      sh`dir=${dir} seconds=${Math.ceil((spec.expiresAt - Date.now()) / 1000)}` +
      `
      while [[ -d $dir && SECONDS -lt seconds ]]; do nap 1; done
      [[ -d $dir ]] || exit
      for id in $(docker ps -aq ${filters}); do docker rm -fv "$id"; done
      for kind in network volume; do
        for id in $(docker $kind ls -q ${filters}); do docker $kind rm "$id"; done
      done`;
    spawn('bash', ['-p', '-c', script], { env: clientEnv(), cwd: '/', detached: true, stdio: 'ignore' })
      .on('error', () => undefined)
      .unref();
    writeOnce(join(dir, 'watched'), '');
  }

  /** The shell leaves once its folder has gone. */
  stop(ref: SandboxRef): void {
    rmSync(this.dirOf(ref), { recursive: true, force: true });
  }
}
