/** A real registry that wants a password and holds the tiny image, behind a front that can fail. */
import { afterAll, afterEach, beforeAll } from '@jest/globals';
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { chmodSync, existsSync, writeFileSync } from 'node:fs';
import { createServer, request } from 'node:http';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import { findProgram, runProgram } from '../../../system/programs';
import { serveBeside } from '../../support/engine-network';
import { tempDir, writeFiles } from '../../support/tasks';
import { unique, until } from './harness';
import { makeLayers, savedImage } from './tiny-image';

const [USER, PASSWORD] = ['trainer', 'open sesame'];

/** The places where Docker's config can hold a login. */
export const LOGINS = ['auths', 'credsStore', 'credHelpers'];

const absent = ['docker-registry', 'htpasswd', 'skopeo'].find((name) => !findProgram(name));
export const noRegistry = absent && `${absent} is not on PATH`;

const RELAY = `const net = require('net'), [port, path] = process.argv.slice(1);
  net.createServer((client) => require('stream').pipeline(client, net.connect(path), client, () => {}))
    .listen(port, '127.0.0.1', () => console.log('listening'));`;

export function useRegistry() {
  const children = [];
  let dir;
  let outage;
  const pass = (incoming, response) => {
    if (outage && incoming.url.includes(outage.path) && outage.refused < outage.times) {
      outage.refused++;
      const errors = [{ code: outage.status === 429 ? 'TOOMANYREQUESTS' : 'UNAVAILABLE', message: 'later' }];
      response.writeHead(outage.status, { 'content-type': 'application/json' });
      return response.end(JSON.stringify({ errors }));
    }
    const { method, headers } = incoming;
    const path = incoming.url.replace(/^\/v2\/tiny-\w+\//, '/v2/tiny/');
    const onward = request({ socketPath: join(dir, 'registry'), method, path, headers }, (answer) =>
      answer.pipe(response.writeHead(answer.statusCode, answer.headers)),
    );
    incoming.pipe(onward.on('error', () => response.destroy()));
  };
  const [front, back] = [createServer(pass), createServer(pass)];

  const registry = {
    host: '',
    /** A name for the image that nobody has pulled yet. */
    newImage: () => `${registry.host}/tiny-${unique()}:1`,
    /** Answers the next requests for `path` with `status`. */
    fail: (status: number, times = Infinity, path = '/manifests/') =>
      (outage = { status, times, path, refused: 0 }),
    /** Gives it the same address in another process's network. */
    async reachFrom(pid) {
      children.push(await serveBeside(pid, ['-e', RELAY, registry.host.split(':')[1], join(dir, 'back')]));
    },
    /** Makes DOCKER_CONFIG a new folder that has the login. The helper reads a variable, as those of the clouds do. */
    logIn(where = 'auths', more = {}, password = PASSWORD) {
      const config = {
        auths: { [registry.host]: { auth: btoa(`${USER}:${password}`) } },
        credsStore: 'test',
        credHelpers: { [registry.host]: 'test' },
      };
      const folder = writeFiles(tempDir(), {
        'config.json': JSON.stringify({ [where]: config[where], ...more }),
        'docker-credential-test': `#!/bin/bash
          [[ $1 != list ]] || { echo '{"${registry.host}": "${USER}"}'; exit; }
          read -r asked; [[ $asked == ${registry.host} ]] || { echo 'credentials not found in native keychain'; exit 1; }
          echo "{\\"Username\\": \\"${USER}\\", \\"Secret\\": \\"$HELPER_SECRET\\"}"`,
      });
      chmodSync(join(folder, 'docker-credential-test'), 0o755);
      Object.assign(process.env, {
        DOCKER_CONFIG: folder,
        HELPER_SECRET: password,
        PATH: `${process.env.PATH}:${folder}`,
      });
    },
  };

  beforeAll(async () => {
    dir = tempDir();
    const config = {
      version: '0.1',
      storage: { filesystem: { rootdirectory: join(dir, 'data') } },
      http: { net: 'unix', addr: join(dir, 'registry') },
      auth: { htpasswd: { realm: 'test', path: join(dir, 'passwords') } },
    };
    writeFiles(dir, { 'config.yml': JSON.stringify(config) });
    writeFileSync(join(dir, 'image.tar'), savedImage(makeLayers()));
    execFileSync('htpasswd', ['-Bbc', join(dir, 'passwords'), USER, PASSWORD], { stdio: 'ignore' });
    children.push(spawn('docker-registry', ['serve', join(dir, 'config.yml')], { stdio: 'ignore' }));
    await until(() => existsSync(join(dir, 'registry')));
    await once(front.listen(0, '127.0.0.1'), 'listening');
    await once(back.listen(join(dir, 'back')), 'listening');
    registry.host = `127.0.0.1:${(front.address() as AddressInfo).port}`;
    const options = ['--quiet', '--dest-tls-verify=false', `--dest-creds=${USER}:${PASSWORD}`];
    await runProgram([
      'skopeo',
      'copy',
      ...options,
      `docker-archive:${dir}/image.tar`,
      `docker://${registry.host}/tiny:1`,
    ]);
  });
  afterEach(() => void (outage = undefined));
  afterAll(() => {
    for (const child of children) child.kill();
    for (const server of [front, back]) server.close().closeAllConnections();
  });
  return registry;
}
