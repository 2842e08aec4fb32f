/** What a trial's verifiers left, laid out as in Harbor's trial directory. */
import { mkdir } from 'node:fs/promises';
import { basename, dirname, join, posix } from 'node:path';
import { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { extract } from 'tar-fs';
import { manifestSchema } from '../../activities/workspace/artifacts/collect';
import { readStored, type Store } from '../../store/store';
import { MAIN_SERVICE } from '../../activities/task/config';
import type { TrialResult } from '../../core/result';
import { write, writeJson } from './common';

async function writeArtifacts(store: Store, id: string, from: string, dir: string): Promise<void> {
  const manifest = await readStored(store, id, `${from}/manifest.json`, manifestSchema);
  if (!manifest) return;
  const entries = [];
  for (const { source, service, destination, file, type = 'file' } of manifest.artifacts) {
    const path = posix.join('artifacts', posix.resolve('/', destination?.length ? destination : source));
    const archive = file === undefined ? null : await store.get(id, file);
    if (archive) {
      const target = join(dir, path);
      await mkdir(dirname(target), { recursive: true });
      const renamed = (name: string): string => name.replace(/^[^/]*/, () => basename(target));
      const unpacker = extract(dirname(target), {
        map: (header) => ({
          ...header,
          name: renamed(header.name),
          ...(header.type === 'link' &&
            'linkname' in header && { linkname: renamed(String(header.linkname)) }),
        }),
      });
      await pipeline(Readable.from([archive]), unpacker);
    }
    entries.push({
      source,
      destination: path,
      type,
      status: archive ? 'ok' : 'failed',
      service: service === MAIN_SERVICE ? null : service,
    });
  }
  await writeJson(join(dir, 'artifacts', 'manifest.json'), entries);
}

/** A task with steps has them under `steps/<name>/`, in the store as in Harbor. */
export async function writeOutputs(store: Store, { id, steps }: TrialResult, dir: string): Promise<void> {
  for (const folder of steps?.map(({ name }) => `steps/${name}/`) ?? ['']) {
    for (const file of [`${folder}verifier/test-stdout.txt`, `${folder}verifier/report.json`]) {
      const bytes = await store.get(id, file);
      if (bytes) await write(join(dir, file), bytes);
    }
    await writeArtifacts(store, id, `${folder}verifier/artifacts`, join(dir, folder));
  }
}
