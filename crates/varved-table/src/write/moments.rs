//! A count, a sum and a sum of squares, held exactly.
//!
//! Every float is an integer times a power of two, and so are their sums. So the order and the grouping of additions
//! cannot matter, nothing cancels, and a result is rounded once.

use num_bigint::{BigInt, Sign};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Moments {
    count: u64,
    sum: Exact,
    squares: Exact,
    /// The bits of the sum of the infinities and NaNs, which is zero if there were none.
    #[serde(default, skip_serializing_if = "is_zero")]
    infinite: u64,
}

fn is_zero(bits: &u64) -> bool {
    *bits == 0
}

impl Moments {
    pub fn add(&mut self, value: f64) {
        self.count += 1;
        if value.is_finite() {
            let value = Exact::from(value);
            self.squares.add(value.times(&value));
            self.sum.add(value);
        } else {
            let sum = f64::from_bits(self.infinite) + value;
            self.infinite = if sum.is_nan() { f64::NAN } else { sum }.to_bits();
        }
    }

    pub fn sum(&self) -> Option<f64> {
        self.sum_over(1)
    }

    pub fn mean(&self) -> Option<f64> {
        self.sum_over(self.count.into())
    }

    fn sum_over(&self, divisor: u128) -> Option<f64> {
        if self.count == 0 {
            return None;
        }
        Some(self.sum.over(divisor) + f64::from_bits(self.infinite))
    }

    /// The sample variance, as SQL's `var_samp`.
    pub fn variance(&self) -> Option<f64> {
        if self.count < 2 {
            return None;
        }
        if self.infinite != 0 {
            return Some(f64::NAN);
        }
        let count = u128::from(self.count);
        let mut spread = self.squares.times(&Exact { number: count.into(), power: 0 });
        spread.add(self.sum.times(&Exact { number: -&self.sum.number, power: self.sum.power }));
        Some(spread.over(count * (count - 1)))
    }
}

/// An integer, and the power of two that it is multiplied by.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
struct Exact {
    number: BigInt,
    power: i32,
}

impl Exact {
    fn add(&mut self, other: Self) {
        let power = self.power.min(other.power);
        self.number <<= self.power - power;
        self.number += other.number << (other.power - power);
        self.power = power;
    }

    fn times(&self, other: &Self) -> Self {
        Self { number: &self.number * &other.number, power: self.power + other.power }
    }

    /// The same value without trailing zeros, so that equal values are spelled alike.
    fn reduced(self) -> Self {
        match self.number.trailing_zeros() {
            Some(zeros) => Self { number: self.number >> zeros, power: self.power + zeros as i32 },
            None => Self::default(),
        }
    }

    /// The quotient, rounded once.
    fn over(&self, divisor: u128) -> f64 {
        const QUOTIENT_BITS: i32 = 100;
        let Self { number, power } = self.clone().reduced();
        let shift = QUOTIENT_BITS + divisor.ilog2() as i32 - number.bits() as i32;
        let dividend = number.magnitude() << shift.max(0);
        let divisor = num_bigint::BigUint::from(divisor) << (-shift).max(0);
        // A remainder sets the last bit, which is all that rounding needs to know of it.
        let is_inexact = (&dividend % &divisor).bits() > 0;
        let quotient = u128::try_from(dividend / divisor).unwrap_or(u128::MAX) | u128::from(is_inexact);
        // The power is applied in two steps, since alone it may lie past a float's range.
        let power = (power - shift).clamp(-2000, 2000);
        let magnitude = quotient as f64 * 2f64.powi(power / 2) * 2f64.powi(power - power / 2);
        if number.sign() == Sign::Minus { -magnitude } else { magnitude }
    }
}

impl From<f64> for Exact {
    fn from(value: f64) -> Self {
        let exponent = (value.to_bits() >> 52 & 0x7ff) as i32;
        let fraction = (value.to_bits() & ((1 << 52) - 1)) as i64;
        let digits = if exponent == 0 { fraction } else { fraction | 1 << 52 };
        let signed = if value < 0.0 { -digits } else { digits };
        Self { number: signed.into(), power: exponent.max(1) - 1075 }.reduced()
    }
}

impl From<Exact> for String {
    fn from(exact: Exact) -> Self {
        let Exact { number, power } = exact.reduced();
        format!("{number:x}p{power}")
    }
}

impl TryFrom<String> for Exact {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parse = |(number, power): (&str, &str)| {
            let number = BigInt::parse_bytes(number.as_bytes(), 16)?;
            Some(Self { number, power: power.parse::<i16>().ok()?.into() })
        };
        text.split_once('p').and_then(parse).ok_or("it is no exact number")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stores and reads the state after each value.
    fn results(values: &[f64]) -> [Option<f64>; 3] {
        let moments = values.iter().fold(Moments::default(), |mut moments, &value| {
            moments.add(value);
            serde_json::from_str(&serde_json::to_string(&moments).unwrap()).unwrap()
        });
        [moments.sum(), moments.mean(), moments.variance()]
    }

    #[test]
    fn nothing_cancels() {
        assert_eq!(results(&[1e15 + 4.0, 1e15 + 7.0, 1e15 + 13.0, 1e15 + 16.0])[2], Some(30.0));
        assert_eq!(results(&[1e100, 1.0, -1e100])[..2], [Some(1.0), Some(1.0 / 3.0)]);
        assert_eq!(results(&[0.1; 10]), [1.0, 0.1, 0.0].map(Some));
    }

    #[test]
    fn the_ends_of_the_range_hold() {
        assert_eq!(results(&[f64::MAX, f64::MAX]), [f64::INFINITY, f64::MAX, 0.0].map(Some));
        assert_eq!(results(&[-5e-324, -5e-324]), [-1e-323, -5e-324, 0.0].map(Some));
        assert_eq!(results(&[f64::NEG_INFINITY]), [Some(f64::NEG_INFINITY), Some(f64::NEG_INFINITY), None]);
        assert!(results(&[f64::INFINITY, 1.0, f64::NEG_INFINITY]).iter().all(|result| result.unwrap().is_nan()));
        assert_eq!(results(&[]), [None; 3]);
    }
}
