import type { FileDiff } from './data';

const ESCAPES: Record<string, string> = { t: '\t', n: '\n', r: '\r' };

/** Git quotes a name as C does, byte by byte. */
function unquote(name: string): string {
  if (!name.startsWith('"')) return name;
  const bytes = Buffer.from(name.slice(1, -1))
    .toString('latin1')
    .replace(/\\([0-7]{3}|.)/g, (_, code: string) =>
      code.length === 3 ? String.fromCharCode(parseInt(code, 8)) : (ESCAPES[code] ?? code),
    );
  return Buffer.from(bytes, 'latin1').toString();
}

/** Our patches follow no renames, so a header is the same name twice. */
export function filesIn(patch: string): FileDiff[] {
  const [, ...sections] = `\n${patch}`.split('\ndiff --git ');
  return sections.map((section) => {
    const [header = '', ...lines] = section.replace(/\n$/, '').split('\n');
    const path = unquote(header.slice(0, (header.length - 1) / 2)).slice('a/'.length);
    const start = lines.findIndex((line) => line.startsWith('@@'));
    if (start < 0) {
      const modes = lines.filter((line) => /^(new|old|deleted) (file )?mode /.test(line));
      const notes = lines.includes('GIT binary patch') ? [...modes, 'binary file'] : modes;
      return { path, added: 0, removed: 0, hunks: notes.join('\n') };
    }
    const body = lines.slice(start);
    const count = (sign: string): number => body.filter((line) => line.startsWith(sign)).length;
    return { path, added: count('+'), removed: count('-'), hunks: body.join('\n') };
  });
}
