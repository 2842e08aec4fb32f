import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { fencedBlocks } from '../../../activities/agent/fences';

const DEFINITION = /(?<![` \t])([ \t]*)(`{3,})(?:bash|mswea_bash_command)[ \t]*\r?\n([\s\S]*?)\r?\n\1?\2/g;
const pieces = (all: string[], maxLength: number) =>
  fc.array(fc.constantFrom(...all), { minLength: 1, maxLength, size: 'max' }).map((list) => list.join(''));
const FENCES = ['```bash\n', '````bash\r\n', '```', '`', '\n', '\n```', '\r\n', ' ', '\t', 'ls'];

test('the blocks are those of their definition', () => {
  fc.assert(
    fc.property(pieces(FENCES, 30), (text) => {
      const defined = [...text.matchAll(DEFINITION)].map((match) => ({
        start: match.index,
        end: match.index + match[0].length,
        body: match[3],
      }));
      expect(fencedBlocks(text)).toEqual(defined);
    }),
    { numRuns: 5000 },
  );
});
