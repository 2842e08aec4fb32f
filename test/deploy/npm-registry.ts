/** An npm registry for a build with no route out. It serves this checkout's lock file, from the cache that `npm ci` filled. */
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { createReadStream, existsSync, readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { ROOT } from '../support/processes';

/** Each cluster has a loopback of its own. Another port would be another build argument, and spoil the build's cache. */
const PORT = 4873;

interface Locked {
  name?: string;
  version: string;
  integrity?: string;
}

export async function startNpmRegistry() {
  const cache = execFileSync('npm', ['config', 'get', 'cache'], { encoding: 'utf8' }).trim();
  const lock: { packages: Record<string, Locked> } = JSON.parse(
    readFileSync(join(ROOT, 'package-lock.json'), 'utf8'),
  );
  const locked = Object.entries(lock.packages).flatMap(([path, { name, version, integrity }]) =>
    integrity === undefined
      ? []
      : {
          name: name ?? path.replace(/.*node_modules\//, ''),
          version,
          integrity,
          hex: Buffer.from(integrity.replace('sha512-', ''), 'base64').toString('hex'),
        },
  );
  const server = createServer((request, response) => {
    const wanted = decodeURIComponent(request.url ?? '').slice(1);
    const [, a, b, rest] = /^-\/(\w\w)(\w\w)(\w+)\.tgz$/.exec(wanted) ?? [];
    if (rest) {
      const file = join(cache, '_cacache/content-v2/sha512', a, b, rest);
      if (existsSync(file)) createReadStream(file).pipe(response);
      else response.writeHead(404).end(JSON.stringify({ error: `Not in ${cache}. Run "npm ci".` }));
      return;
    }
    const versions = locked
      .filter(({ name }) => name === wanted)
      .map(({ name, version, integrity, hex }) => [
        version,
        { name, version, dist: { integrity, tarball: `http://${request.headers.host}/-/${hex}.tgz` } },
      ]);
    response.end(JSON.stringify({ name: wanted, versions: Object.fromEntries(versions) }));
  });
  await once(server.listen(PORT, '127.0.0.1'), 'listening');
  return { url: `http://127.0.0.1:${PORT}`, close: () => server.close() };
}
