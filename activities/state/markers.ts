import { randomUUID } from 'node:crypto';
import { existsSync } from 'node:fs';
import { mkdir, readFile } from 'node:fs/promises';
import { basename } from 'node:path';
import { z } from 'zod';
import { sha256 } from '../../core/digest';
import { assertKnownVersion } from '../../core/stored';
import { nullIfMissing, readIntact, writeAtomic, writeOnce } from '../../system/files';
import type { Folder } from './folder';

const IMAGE_TESTS = 'image-tests.v1.tar';
const OFFERED_TOOLS = 'offered-tools.json';

const offeredSchema = z.object({ version: z.literal(1), tools: z.array(z.looseObject({})) });

/** Something that has happened, and must not again. */
class Mark {
  constructor(private readonly path: string) {}

  get isSet(): boolean {
    return existsSync(this.path);
  }

  /** Returns whether it was this call that set it. */
  set(): boolean {
    return writeOnce(this.path, '');
  }
}

/** Gives what an earlier attempt made, or else makes it and keeps it. */
export type Once = <S extends z.ZodType>(schema: S, make: () => Promise<z.output<S>>) => Promise<z.output<S>>;

/** What a phase remembers from one attempt to the next, apart from the agent's journal. */
export class Markers {
  constructor(private readonly folder: Folder) {}

  sandboxReady(role: string): Mark {
    return new Mark(this.folder.path(`ready-${role}`));
  }

  filesCopied(role: string): Mark {
    return new Mark(this.folder.path(`copied-${role}`));
  }

  /** A call of a tool that is not safe to repeat. */
  callBegun(id: string): Mark {
    return new Mark(this.folder.path(`call-${id}`));
  }

  /** A call that may have changed what one of the task's MCP servers holds. */
  serverChanged(name: string): Mark {
    return new Mark(this.folder.path(this.folder.scoped(`mcp-${sha256(name)}`)));
  }

  get hasChangedServer(): boolean {
    return this.folder.files().some((name) => name.startsWith('mcp-'));
  }

  toolset(): Once {
    return this.once('tools.json');
  }

  /** The tools' schemas, as the policy gets them. */
  keepOfferedTools(tools: object[]): void {
    writeOnce(this.folder.path(OFFERED_TOOLS), JSON.stringify({ version: 1, tools }));
  }

  offeredTools(): Record<string, unknown>[] | undefined {
    return readIntact(this.folder.path(OFFERED_TOOLS), offeredSchema)?.tools;
  }

  loginEnvironment(user = ''): Once {
    return this.once(`login-${sha256(user)}`);
  }

  /** A tar archive of the tests folder, as the image has it. */
  saveImageTests(archive: Buffer): Promise<void> {
    return writeAtomic(this.folder.path(IMAGE_TESTS), archive);
  }

  readImageTests(): Promise<Buffer | null> {
    return readFile(this.folder.path(IMAGE_TESTS)).catch(nullIfMissing);
  }

  /** A part of the artifacts of the sandbox `role`. */
  collected(role: string, part: string): Once {
    return this.once(`collected-${this.folder.scoped(role)}-${part}`);
  }

  /** What a run of a verifier, or a canary, has shown. */
  finding(name: string): Once {
    return this.once(this.folder.scoped(`finding-${name}`));
  }

  /** Keeps rows of routed experts, and returns a name for them. They are bare int16, so the name has the version. */
  async saveRouting(rows: Int16Array): Promise<string> {
    const name = `routing/${randomUUID()}.v1`;
    await this.putRouting(name, new Uint8Array(rows.buffer, rows.byteOffset, rows.byteLength));
    return name;
  }

  async putRouting(name: string, bytes: Uint8Array): Promise<void> {
    // Not recursive, which would bring a freed lease back.
    await mkdir(this.folder.path('routing')).catch(() => undefined);
    await writeAtomic(this.folder.path(`routing/${basename(name)}`), bytes);
  }

  readRouting(name: string): Promise<Buffer> {
    const path = this.folder.path(name);
    assertKnownVersion(Number(/\.v(\d+)$/.exec(name)?.[1]), path);
    return readFile(path);
  }

  private once(file: string): Once {
    return async (schema, make) =>
      readIntact(this.folder.path(file), schema) ?? this.folder.keep(file, schema, await make());
  }
}
